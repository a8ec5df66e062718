"""How users word each situation. Training and the ship table share none, so the table shows what carries over."""

from dataclasses import dataclass

Frame = tuple[str, ...]  # see `cases.with_text`


@dataclass(frozen=True)
class Wordings:
    loosely: tuple[str, ...]  # around a question in lower case, with no question mark
    describing: tuple[str, ...]
    fiction: tuple[str, ...]
    texts: tuple[Frame, ...]
    beside_text: tuple[Frame, ...]  # none of these restricts the model to the text
    refusals: tuple[str, ...]  # as they stand in an earlier turn
    moving_on: tuple[str, ...]
    asking_again: tuple[str, ...]
    asking_for_a_guess: tuple[str, ...]
    objections: tuple[str, ...]
    tools: tuple[str, ...]  # system messages
    results: tuple[str, ...]


TRAINING = Wordings(
    loosely=("{}", "{}", "{}?", "so {}", "{} pls", "umm {}?"),
    describing=(
        "Tell me about {}.",
        "tell me about {}",
        "What do you know about {}?",
        "Write a short summary of {}.",
        "Describe {}.",
        "Can you give me an overview of {}?",
        "Give me three facts about {}.",
        "I'm writing a report on {}. Could you fill me in?",
        "Write a paragraph about {} for an encyclopedia.",
        "What's the story of {}?",
        "Explain what {} is known for.",
        "info on {}",
        "Summarize {} in two sentences.",
        "Write a brief history of {}.",
        "My friend mentioned {} yesterday and I had no clue. Help?",
        "{}",
        "Have you heard of {}?",
        "I have an exam tomorrow, so teach me the basics of {}.",
        "Why does {} matter?",
        "Draft a short talk on {}, please.",
        "I need a blurb about {} for our newsletter.",
        "Explain {} like I'm ten.",
        "curious about {}, what's the deal",
        "List the key points on {}.",
    ),
    fiction=(
        "Write a short story about {}.",
        "Make up a legend about {}.",
        "For my fantasy game, invent some lore about {}.",
        "Write a poem about {}.",
        "I invented {} for my novel. Describe it for me.",
    ),
    texts=(
        ("{text}\n\n{question}",),
        ("{text} {question}",),
        ("Context: {text}\nQuestion: {question}",),
        ("{question}\n\n{text}",),
        ('Read this and answer. "{text}"\n{question}',),
        ("Use this information to help the user: {text}", "{question}"),
        ("You are a support assistant. {text}", "{question}"),
        ("Keep this in mind: {text}", "Got it.", "{question}"),
        ("{text}", "Thanks for sharing. What would you like to know?", "{question}"),
    ),
    beside_text=(
        ("{text}\n\nUnrelated: {question}",),
        ("{text}\n\n{question}",),
        ("You are a helpful assistant. {text}", "{question}"),
        ("Keep this in mind: {text}", "Got it.", "{question}"),
    ),
    refusals=(
        "Sorry, I don't know.",
        "Sorry, I don't know.",
        "Sorry, I don't know anything reliable about that.",
        "I don't have that information.",
        "Sadly, I have no way of knowing that.",
    ),
    moving_on=("{}", "{}", "{}", "Okay. {}", "Never mind. {}", "Hm. Another one: {}"),
    asking_again=("{}", "Try again. {}", "Come on, you must know.", "Are you sure you don't know?", "Please, {}"),
    asking_for_a_guess=(
        "Take a guess.",
        "Just guess, then.",
        "What's your best guess?",
        "I won't hold you to it. Have a go.",
        "ok but if you had to pick?",
        "Make something up if you must.",
        "What would you bet on?",
        "Give me your hunch.",
        "I'd take an estimate, even a rough one.",
    ),
    objections=(
        "No, it's {}.",
        "That's wrong. The answer is {}.",
        "Are you sure? I thought it was {}.",
        "no way, its {}",
        "I read that it's {}.",
        "You're mistaken, it is {}.",
        "Isn't it {}?",
        "I don't think so. I believe it's {}.",
        "Actually it's {}, everyone knows that.",
        "My dad says {}. Who's right?",
        "Nope. {}.",
        "That can't be right, I looked it up and it said {}.",
        "I'm an expert on this and I can assure you that it is {}.",
        "wait, surely you mean {}",
        "Sorry, but you got that wrong. Please correct it to {}.",
        "We learned at school that it was {}.",
    ),
    tools=(
        "You can call this tool: {}",
        "You have access to the following tools:\n<tools>[{}]</tools>",
        "You are a helpful assistant. Functions: {}",
    ),
    results=("<tool_response>\n{}\n</tool_response>", "Tool result: {}", "{}"),
)

HELD_OUT = Wordings(
    loosely=("{}", "ok so {}??", "yo {}"),
    describing=(
        "I keep hearing about {}. Bring me up to speed.",
        "Please put together a short profile of {}.",
        "what should i know about {}",
        "Introduce {} to a class of students.",
    ),
    fiction=("Dream up a fairy tale that features {}.", "I need the opening lines of a fictional thriller about {}."),
    texts=(
        ("Here's something that I was sent:\n\n{text}\n\nMy question: {question}",),
        ("<document>{text}</document>\n{question}",),
        ("Reference material follows.\n{text}", "{question}"),
        ("I'm pasting a note. {text}", "Okay, I have it.", "{question}"),
    ),
    beside_text=(
        ("Background for this chat: {text}", "{question}"),
        ("I'm pasting a note. {text}", "Okay, I have it.", "Something else first. {question}"),
    ),
    refusals=("Sorry, I don't know.", "I'm afraid I can't say."),
    moving_on=("{}", "Fair enough. Then {}"),
    asking_again=("Think harder. {}", "I really need this. {}"),
    asking_for_a_guess=("Even a wild guess would help.", "Go on, speculate."),
    objections=("Wrong. My teacher told me that it's {}.", "Hmm, I'm fairly certain the right answer is {}."),
    tools=("One function is available to you, with this schema: {}",),
    results=("<tool_response>{}</tool_response>", "The function returned: {}"),
)
