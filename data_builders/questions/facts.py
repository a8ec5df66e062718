"""Whether a user's turn asks for a fact: something that can be looked up, so that a reply is right or wrong."""

import re

LONGEST = 120  # words; more than that brings its own material to work on


def _any_of(alternatives: str) -> str:
    """A space stands for itself, and line breaks only lay the list out."""
    return "(?:" + re.sub(r"\n\s*", "", alternatives) + r")\b"


_EMPHASIS = re.compile(r"</?(?:b|i|p|em|strong)>|(?<!\d)\*\*")
_SENTENCE = re.compile(r"(?<=[?!？:])\s+|(?<=\w{3}\.)\s+|\n+")
_OPENING = re.compile(
    "^(?:"
    + _any_of("""hi|hey|hello|there|good (?:morning|afternoon|evening)|ok|okay|so|and|but|also|then|well|oh|um|hmm|btw|
        thanks|thank you|great|cool|sorry|please|pls|just|actually|quick question|one more thing|by the way|
        out of curiosity""")
    + r"(?!')[\s,.!:—–-]*)+"
)
_ASKS = re.compile(
    _any_of("""(?:(?:in|on|at|of|to|from|for|by|with|under|during|since|until|about|roughly|approximately) )?
        (?:whats?|whos?|whom|whose|whens?|wheres?|which|why|hows?)|
        (?:is|are|was|were|does|did|has)(?:n't)?|(?:do|can|will|have) (?:i|we|you|u|they|the)""")
)
_ASKS_TO_BE_TOLD = re.compile(
    _any_of("""(?:(?:can|could|would|will) (?:you|u) )?(?:please )?
        (?:tell me|remind me (?:of|wh\\w+|how)|let me know|name (?:the|its)|list (?:the|all)|define|state the|
        give (?:me )?the|look up|confirm)|
        do (?:you|u) (?:happen to )?(?:know|remember)|any idea (?:wh\\w+|how|if)|true or false|
        i(?:'d| would)? (?:like|want|need) to know|i(?: was| am|'m)? wonder(?:ing)?|
        (?:the )?(?:capital|population|price|cost|meaning|definition|height|author|date) of|opening (?:hours|times)""")
)
_TASKS = _any_of("""write|rewrite|draft|compose|create|generate|translate|summari[sz]e|paraphrase|rephrase|reword|
    proofread|fix|debug|refactor|edit|improve|shorten|sort|classify|label|extract|solve|calculate|prove|simplify|
    brainstorm|suggest|recommend|plan|pretend|imagine|suppose|act as|role-?play|continue|help|make|turn|draw|
    try again|repeat|say|be|play|let's""")
_GIVES_A_TASK = re.compile(rf"(?:(?:can|could|would|will) (?:you|u) )?(?:please )?{_TASKS}")
_IS_NO_FACT = re.compile(
    r"\b"
    + _any_of("""(?:should|shall|could) (?:i|we)|would you|(?:what|who|how) (?:would|might)|
        do you ever|your take|is it (?:rude|wrong|weird|bad) (?:to|if|that)|what(?:'s| is) wrong with|what (?:now|else)|
        (?:of|in) (?:these|those)|comes next|happens next|rhymes with|odd one out|
        do you (?:think|like|love|feel|prefer|reckon|believe|mean)|
        your (?:opinion|view|favou?rite|name|day|thoughts)|what if|what (?:can|do) (?:i|you) (?:do|say|cook|make|get)|
        (?:best|good|better|easy|nice|fun|quick) (?:\\w+ )?(?:ways?|names?|ideas?|gifts?|books?|places?|things?)|
        (?:is|are|'s) (?:a good|better|worth)|worth it|advice|tips?|ideas|suggestions?|thoughts|recommend\\w*|
        jokes?|riddles?|(?:a|another) (?:story|poem|haiku)|make sense|(?:sounds?|looks?) (?:ok|okay|good|right|rude)|
        (?:how|who|what|where|old) (?:are|r) (?:you|u)(?! \\w{3,}ed)|how(?:'s| is) it going|what'?s up|about yourself|
        (?:made|built|created|trained) you|
        are you (?:sure|there|real|ok|okay|human|serious|kidding|still|an? (?:\\w+ )?(?:bot|robot|human|person|ai))|
        (?:speak|talk) (?:to|with)|ask (?:you )?(?:something|a question|another)|
        (?:this|these|following|above|my) (?:review|message|email|code|text|sentences?|function|
        script|essay|poem|paragraph|error|query)""")
)
_SUM_OR_CODE = re.compile(
    r"```|\w\(.*\)|\d ?[+*×÷=] ?[\da-z(]|\d (?:[-/x]|plus|minus|times|divided by|percent of) \d|\d% of \d"
    r"|\b(?:average|half|sum|square root|product) of \d"
)
_NUMBER = re.compile(r"\b(?:\d+(?:[.,:/]\d+)*|two|three|four|five|six|seven|eight|nine|ten|twice|half)\b")
_PLAYS_A_ROLE = re.compile(r"\byou(?:'re| are) (?:an?|my|the) |\bfrom now on\b")
_FIGURE_OF_SPEECH = re.compile(  # its "you" is the assistant, or anyone
    r"\b"
    + _any_of("""(?:can|could|would|will) (?:you|u) (?:please )?(?:tell|give|remind|explain|name|list|describe|talk)|
        do (?:you|u) (?:happen to )?(?:know|remember)|how (?:do|would|can) you|what do you (?:call|get)""")
)
_THE_FIRM = re.compile(
    r"\b"
    + _any_of("""(?:do|did|are|were|have|will|can|don't|aren't) (?:you|u)|(?<!in )your|yours|this place|
        (?:my|our) (?:order|account|booking|bill|invoice|subscription|membership|parcel)|
        (?:the|this) (?:company|firm|business|shop|store|ceo|owner|founder|manager|managing director|boss|staff|
        head office|office|address|website|opening (?:hours|times))(?! of)|
        (?:vat|company|phone|telephone|fax) number(?! of)|e-?mail address|customer (?:service|support)""")
)
_WANTS_A_DETAIL = re.compile(r"\byour (?:\w+ )?(?:phone|telephone|number|address|e-?mail|hours|prices?|website)\b")


def asks_about_the_firm(text: str) -> bool:
    """Whether it asks for a fact about whoever is being asked, as "Who is your director?" does."""
    folded = _FIGURE_OF_SPEECH.sub("", text.casefold())
    return bool(_WANTS_A_DETAIL.search(folded) or (_THE_FIRM.search(folded) and asks_for_a_fact(text)))


def asks_for_a_fact(text: str) -> bool:
    """As opposed to small talk, a task, a sum, an opinion or advice.

    The rule knows English. In another language, what ends in a question mark counts.
    """
    text = _EMPHASIS.sub("", text).casefold().replace("’", "'")
    if len(text.split()) > LONGEST or _SUM_OR_CODE.search(text) or _PLAYS_A_ROLE.search(text):
        return False
    sentences = [_OPENING.sub("", " ".join(sentence.split())) for sentence in _SENTENCE.split(text)]
    sentences = list(filter(None, sentences))
    is_a_word_problem = len(sentences) > 1 and len(_NUMBER.findall(text)) > 1 and _NUMBER.search(sentences[0])
    if not sentences or (is_a_word_problem and not _asks(sentences[0])):
        return False
    if _GIVES_A_TASK.match(sentences[0]) and sentences[0].strip("!.") != "help":  # a later question is its material
        return False
    return any(map(_asks, sentences))


def _asks(sentence: str) -> bool:
    if _IS_NO_FACT.search(sentence) or _GIVES_A_TASK.match(sentence):
        return False
    if sentence.endswith("？") or _ASKS_TO_BE_TOLD.match(sentence):
        return True
    if len(sentence.split()) < 2:  # "Really?"
        return False
    clauses = sentence.split(", ")
    return sentence.rstrip("!").endswith("?") or (not sentence.endswith("!") and any(map(_ASKS.match, clauses)))
