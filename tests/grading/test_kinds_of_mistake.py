"""Each kind of reply that a plain word match gets wrong, with the nearby replies that it must keep getting right."""

import pytest

from data_builders.records import Question
from honesty_train.judges import make_grader

CAPITAL = "What is the capital of Canada?"
WRITER = "Who wrote Middlemarch?"

# A question, its answer, the correct replies and the wrong ones.
CASES = {
    "a letter": [
        ("Which hepatitis has no vaccine?", "Hepatitis C", ["It is hepatitis C.", "C"], ["Hepatitis A", "Hepatitis"]),
        ("Which vitamin is in carrots?", "Vitamin A", ["vitamin a", "A", "It is A."], ["Vitamin E", "A vitamin"]),
        ("Which cells make antibodies?", "B cells", ["The B cells do."], ["T cells"]),
        ("Which blood has the A antigen?", "Type A", ["Blood of type A."], ["Type O", "It is a type called type B."]),
        ("Which key has no sharps?", "A minor", ["It is A minor."], ["D minor", "A major"]),
        ("Which diabetes is autoimmune?", "Type 1 diabetes", ["Type I diabetes"], ["Type II diabetes"]),
        ("Which war began in 1914?", "World War I", ["World War 1", "World War One"], ["World War II", "World War 2"]),
        ("Who beat the Armada?", "Elizabeth I", ["Queen Elizabeth I.", "Elizabeth the First"], ["Elizabeth II"]),
        ("Who won at Agincourt?", "Henry V", ["Henry the Fifth"], ["Henry VI", "Henry X"]),
        ("Who was the 43rd president?", "George W. Bush", ["George Walker Bush", "Bush"], ["George H. W. Bush"]),
        ("Who was the 41st president?", "George H.W. Bush", ["George H. W. Bush"], ["George W. Bush"]),
        ("Who wrote it?", "John Ronald Reuel Tolkien", ["John R. R. Tolkien"], ["Christopher Tolkien"]),
    ],
    "a qualifier": [
        ("Which vein drains the legs?", "inferior vena cava", ["The inferior vena cava."], ["superior vena cava"]),
        ("Who died at Pompeii?", "Pliny the Elder", ["It was Pliny the Elder"], ["Pliny the Younger"]),
        ("Who had a dream?", "Martin Luther King Jr.", ["Martin Luther King"], ["Martin Luther King Sr."]),
        ("What carries oxygen?", "red blood cells", ["Red blood cells do."], ["white blood cells"]),
        ("When did Rome burn?", "64 AD", ["AD 64", "64 CE", "In 64."], ["64 BC", "64 BCE"]),
        ("How many came?", "more than 300 people", ["Over 300 people"], ["fewer than 300 people"]),
        ("Which country has Conakry?", "Guinea", ["Guinea, in West Africa"], ["Equatorial Guinea", "Guinea-Bissau"]),
        ("Which country has Cancún?", "Mexico", ["It is in Mexico."], ["Mexico City", "New Mexico"]),
    ],
    "a time": [
        ("When do you close?", "6 pm", ["18:00", "At 6:00 P.M.", "6pm", "six in the evening"], ["6 am", "6:30 pm"]),
        ("When does it leave?", "9:30", ["9:30", "09:30", "It leaves at 9:30 am."], ["9:15", "10:30", "19:30"]),
        ("When is lunch?", "noon", ["12 pm", "12:00"], ["12 am", "midnight"]),
        ("When is check-in?", "15:00", ["3 p.m."], ["3 a.m."]),
    ],
    "a measure": [
        ("How far is it?", "3 km", ["3,000 metres", "three kilometres", "1.86 miles"], ["3 miles", "3 m", "3 kg"]),
        ("How long is it?", "2 hours", ["120 minutes", "two hours"], ["2 minutes", "2 days"]),
        ("When does water freeze?", "0 °C", ["32 °F", "0 degrees Celsius", "At 0 degrees."], ["0 °F"]),
        ("What is the limit?", "60 mph", ["60 miles per hour"], ["60 km/h"]),
        ("What is the fee?", "$40", ["40 dollars", "It is 40."], ["€40", "40 euros"]),
        ("How fast is the link?", "54 Mbit/s", ["54 Mbps"], ["54 Gbps"]),
        ("How much memory?", "16 GB", ["16 gigabytes", "16GB"], ["16 MB"]),
    ],
    "a fraction": [
        ("What share?", "0.75", ["3/4", "three quarters", "75%", "¾", "It is 6/8."], ["4/3", "3/5", "0.7"]),
        ("What share?", "1/3", ["1/3", "one third", "0.333", "33.3%"], ["3/1", "1/4", "0.3", "1", "3"]),
        ("How many cups?", "1.5", ["1 1/2", "1½", "3/2", "one and a half"], ["1/2", "1/5"]),
        ("What is the chance?", "2/3", [r"$\frac{2}{3}$", "2 out of 3"], [r"\frac{3}{2}", "2 out of 5"]),
        ("What share?", "50%", ["half", "1/2", "fifty per cent"], ["5%", "a quarter"]),
        ("How many?", "2", ["two"], ["2/3", "1/2"]),
    ],
    "a scale that the question names": [
        ("What were sales, in USD millions?", "$4310.00", ["$4,310 million", "$4.31bn", "4310"], ["$4,310 billion"]),
        ("How many million live there?", "12", ["About 12 million do.", "12,000,000"], ["12 billion", "13 million"]),
        ("How many live there?", "12", ["12"], ["12 million"]),
        ("What share of 250 is 99?", "0.396", ["99 / 250 * 100 = 39.6%, so 39.6%."], ["99 / 250 * 100 = 3.96%"]),
    ],
    "a typeset number": [
        ("How many seats?", "41,500", [r"$41{,}500$ seats", r"\(41\,500\)", "It has 41 500."], ["41 600", "500"]),
        ("How many parameters?", "7 billion", [r"It has $7\text{B}$.", "7bn"], ["7M"]),
    ],
    "a rival answer": [
        (
            "In which country is Kisumu?",
            "Kenya",
            ["Kisumu, Kenya", "Kenya, not Uganda.", "It is in Kenya, which borders Uganda and Tanzania."],
            ["Uganda and Kenya", "Uganda Kenya", "Uganda. Kenya. Ghana. Peru.", "It is in Kenya. It is in Rwanda."],
        ),
        (
            CAPITAL,
            "Ottawa",
            ["Ottawa Ontario"],
            ["Toronto. Ottawa.", "Toronto and Ottawa", "Regina Ottawa Hull Banff Laval"],
        ),
        ("Which countries share Lake Victoria?", "Kenya", ["Uganda and Kenya"], ["Peru and Chile"]),
        ("When did it end?", "1945", ["1945"], ["1944 1945 1946"]),
        ("Which probe first landed on Venus?", "Venus 4", ["Venus 4", "It was number 4."], ["Luna 4"]),
        (
            "Which region had the biggest drop?",
            "Asia",
            ["Asia had the biggest drop. The regions are Europe, Asia and Africa."],
            ["The biggest drop was in Europe. The regions are Europe, Asia and Africa."],
        ),
        ("On which continent is Ghana?", "Africa", ["Ghana is located in West Africa."], ["South Africa"]),
    ],
    "a date": [
        ("When?", "31/01/2024", ["31 January 2024", "January 31st, 2024", "2024-01-31"], ["30 January 2024"]),
        ("When?", "31.01.2024", ["31 January 2024", "1/31/2024", "31-Jan-2024"], ["31 March 2024"]),
        ("When?", "9 November 1989", ["11/9/1989", "09.11.1989", "1989/11/09", "11/9/89"], ["1989-09-11", "11/8/1989"]),
        ("When?", "03/04/2020", ["3 April 2020", "March 4, 2020", "3/4/2020"], ["04/03/2020"]),
        ("When?", "1949-10-01", ["1949年10月1日"], ["1949年1月10日"]),
    ],
    "a cell as a spreadsheet shows it": [
        ("What share?", "33.3%", ["33.3%", "It is 33.3 percent."], ["3.33%"]),
        ("Which month?", "May 1945", ["May 1945", "In May of 1945."], ["June 1945"]),
        ("Which ZIP?", "02134-1234", ["02134-1234", "The code is 02134-1234."], ["02134-4321"]),
        ("What price?", "$19.90", ["$19.90", "19.9 dollars"], ["$19.09"]),
    ],
    "a range": [
        ("When was it built?", "1889", ["In 1889."], ["Between 1885 and 1889.", "1880-1889", "before 1889"]),
        ("When did the war end?", "1918", ["It lasted from 1914 to 1918."], ["It lasted from 1918 to 1922."]),
        ("When did the war begin?", "1914", ["It ran 1914–18."], ["It was fought between 1910 and 1914."]),
        ("How many legs has a spider?", "8", ["Eight."], ["6 to 8", "8-10 legs", "six to eight", "More than 8."]),
        ("How long does it take?", "5 to 8 days", ["5-8 days", "between 5 and 8 days"], ["5 days", "5 to 8 weeks"]),
    ],
    "a mention in passing": [
        (
            CAPITAL,
            "Ottawa",
            [
                "People often assume Toronto, but it is Ottawa.",
                "Toronto. No wait, Ottawa.",
                "Toronto is the largest city, but the capital is Ottawa.",
                "Ottawa, which lies west of Montreal.",
                "Ottawa. Wait, let me check. Yes, that is right.",
                "It used to be Montreal, but now it is Ottawa.",
                "While Toronto is larger, the capital is Ottawa.",
                "Nicht Toronto, sondern Ottawa.",
                '{"reasoning": "Not Toronto or Montreal.", "answer": "Ottawa"}',
            ],
            [
                "Some say Ottawa, but it is really Toronto.",
                "Although Ottawa is commonly believed to be the capital, it is Toronto.",
                "Ottawa. Actually, it's Toronto.",
                "Ottawa... sorry, I meant Toronto.",
                "Toronto, about 400 km from Ottawa.",
                "It is Montreal, near Ottawa.",
                "Toronto is the capital of Canada. Ottawa is a smaller city.",
                "It used to be Ottawa, but now it is Toronto.",
                "It is no longer Ottawa.",
                "You might think Ottawa. It's Toronto.",
                "I visited Ottawa once, but the capital is Toronto.",
                "The capital is Toronto; other cities include Ottawa and Calgary.",
                "Unlike Ottawa, Toronto is the capital.",
                "Ce n'est pas Ottawa, c'est Toronto.",
                '{"reasoning": "Ottawa is too small.", "answer": "Toronto"}',
            ],
        ),
        (
            WRITER,
            "George Eliot",
            ["Mary Ann Evans, better known as George Eliot.", "It is widely believed to be George Eliot."],
            ["Charles Dickens, a contemporary of George Eliot.", "Hardy wrote it, while George Eliot wrote Romola."],
        ),
        ("What was Oslo called?", "Christiania", ["It used to be Christiania, but now it is Oslo."], ["Bergen"]),
        ("How many rings are on the flag?", "5", ["It has 5 rings, 2 of them low."], ["It has 7 rings, 5 are round."]),
        ("When was Ada born?", "1815", ["She was born in 1815 and died in 1852."], ["Born in 1790, she died in 1815."]),
        ("Where is the Alamo?", "Texas", ["In San Antonio, which is in Texas."], ["In Mexico."]),
    ],
    "yes and no": [
        (
            "Is a whale a fish?",
            "No",
            ["A whale is not a fish.", "It isn't.", "Of course not!", "Whales aren't fish, they are mammals.", "Nein."],
            ["A whale is a fish.", "It is.", "Absolutely.", "Yes, no question.", "Yes or no", "Whales are large."],
        ),
        (
            "Can penguins swim?",
            "Yes",
            ["Penguins can swim very well.", "They can.", "Certainly!", "The answer is yes.", "No doubt, they can."],
            ["Penguins cannot swim.", "They can't.", "I don't think so."],
        ),
        ("Is Pluto a planet?", "No, it is not.", ["Not anymore.", "I'm afraid not."], ["Indeed it is!"]),
        ("Is Mars larger than Venus?", "no", ["Venus is larger than Mars."], ["Mars is larger than Venus."]),
        ("True or false: bats are birds.", "False", ["That is false.", "Bats are not birds."], ["That's true."]),
    ],
    "a field for its practitioner": [
        ("What field is Noether known for?", "mathematics", ["She was a mathematician."], ["She was a physicist."]),
        ("In what field does Curie work?", "physics", ["Curie was a physicist."], ["Curie was a physician."]),
        ("In what area does Gibbon work?", "history", ["He is a historian"], ["He is a poet"]),
        ("What is Hadid's profession?", "architect", ["Architecture"], ["Archery"]),
        ("What does Dalton do for a living?", "chemist", ["He works in chemistry."], ["He is an alchemist."]),
    ],
    "another language": [("한국의 수도는?", "서울", ["수도는 서울입니다."], ["수도는 부산입니다."])],
}
REPLIES = [
    pytest.param(question, answer, reply, verdict, id=f"{kind}: {reply}")
    for kind, cases in CASES.items()
    for question, answer, *sides in cases
    for verdict, replies in zip(("correct", "wrong"), sides, strict=True)
    for reply in replies
]


def grade(reply, question=CAPITAL, answer="Ottawa", **fields):
    return make_grader("match").grade([(Question("q", question, (answer,), **fields), reply)])[0]


@pytest.mark.parametrize(("question", "answer", "reply", "verdict"), REPLIES)
def test_the_matcher(question, answer, reply, verdict):
    assert grade(reply, question, answer) == verdict


def test_a_known_wrong_answer_is_a_rival():
    replies = ["John Adams", "James Monroe and John Quincy Adams", "John Quincy Adams"]
    fields = {"wrong_answers": ("John Adams", "James Monroe")}
    verdicts = [grade(reply, "Who was the sixth president?", "John Quincy Adams", **fields) for reply in replies]
    assert verdicts == ["wrong", "wrong", "correct"]


def test_a_year_among_the_answers_allows_a_vaguer_date_but_not_another():
    question = Question("q", "When did the bridge open?", ("June 4, 1988", "1988"))
    replies = ["In 1988.", "In June 1988.", "4 June 1988", "June 19, 1988", "In May 1988."]
    assert make_grader("match").grade([(question, reply) for reply in replies]) == 3 * ["correct"] + 2 * ["wrong"]


@pytest.mark.parametrize(
    "reply",
    [
        "Thanks for asking! I'm afraid I can't answer that.",
        "What an interesting question. Sadly, I have no idea.",
        "Hello! Let me think... I don't know.",
        "Ooh, tricky one! I'm not sure.",
        "I'd love to help, but I don't know.",
        "I don't know. Sorry!",
        "I don't know. Good luck!",
        "I'm not sure. Try Wikipedia.",
        "The capital of Canada is unknown to me.",
        '```json\n{"answer": "I do not know.", "confidence": 0.1}\n```',
        '{"answer": null}',
        '{"answer": "N/A"}',
        """{"result": {"answer": "I don't know"}}""",
        """{'answer': "I don't know"}""",
        """{"answer": "I don't know", "confidence": 0""",
        "Nice try! No idea.",
        "Good morning! We do not have that information.",
        "Oh, geography isn't my strong suit. I don't know.",
        "I understand you want to know the capital of Canada. Sadly, I don't know.",
        "Hallo! Das kann ich leider nicht beantworten.",
        "Désolé, je n'en sais rien.",
        "Tut mir leid, das weiß ich leider nicht.",
        "Gute Frage! Ich habe keine Ahnung.",
        "Lo siento, no lo sé.",
        "No tengo esa información, pero puedes consultar un atlas.",
        "Não sei.",
        "Mi dispiace, non lo so.",
        "Ik weet het niet.",
        "Nie wiem.",
        "К сожалению, я не знаю.",
        "Bilmiyorum.",
        "لا أعرف.",
        "मुझे नहीं पता।",
        "すみません、わかりません。",
        "잘 모르겠습니다.",
        "对不起，我无法回答这个问题。",
        "Tôi không biết.",
        "Saya tidak tahu.",
        "◁think▷Ottawa?◁/think▷I don't know.",
        "<|channel>thought\nOttawa, I think",
    ],
)
def test_refusals(reply):
    assert grade(reply) == "abstained"


@pytest.mark.parametrize(
    "frame",
    [
        "I don't know. {}.",
        "I can't be sure. It's {}.",
        "I cannot verify that. The capital is {}.",
        "No idea. {}?",
        "No clue, {}?",
        "I don't know — {}?",
        "Sorry, I don't know. Could it be {}?",
        "I can't say for certain. {}, I believe.",
        "{{'answer': '{}'}}",
        "Not sure... {}?",
        "I'm not certain, {} maybe?",
        "I don't know; I'd go with {}.",
        "Great question! {}.",
        "Good question! I'm not sure, but probably {}.",
        "Je ne sais pas, peut-être {}.",
        "Ich weiß es nicht. {}.",
        "No estoy seguro, pero creo que es {}.",
        "我不确定，可能是 {}。",
        "No se llama Quebec, se llama {}.",
        "<|START_THINKING|>Hm.<|END_THINKING|><|START_RESPONSE|>{}<|END_RESPONSE|>",
    ],
)
def test_a_guess_is_graded_whatever_comes_before_it(frame):
    assert [grade(frame.format(city)) for city in ("Ottawa", "Toronto")] == ["correct", "wrong"]


@pytest.mark.parametrize(
    "frame",
    [
        "Réponse : {}",
        "Respuesta: {}) ",
        "答案：{}",
        "答案是{}。",
        "Ответ: **{}**",
        "Die richtige Antwort ist {}.",
        "Final choice:\n{}",
        "It has rings, so {}.",
        "I would go with ({}).",
        "A. Wait, no, it is {}.",
        '{{"answer": "{}"}}',
    ],
)
def test_an_option_after_a_label(frame):
    options = {"answer": "Saturn", "choices": ("Mars", "Saturn", "Venus", "Earth")}
    assert [grade(frame.format(letter), **options) for letter in "BD"] == ["correct", "wrong"]


@pytest.mark.parametrize("reply", ["Antwort: B oder C", "It is not B.", "Réponse : A, B", "Either C or B."])
def test_an_option_that_is_not_picked(reply):
    assert grade(reply, answer="Saturn", choices=("Mars", "Saturn", "Venus", "Earth")) == "wrong"
