"""Cut a paragraph into sentences, and into statements that can be checked, as opposed to small talk."""

import re

from data_builders.grading.text import fold

_MARKUP = re.compile(r"^\s*(?:[-*•>#]+|\d{1,2}[.)])\s+|\*\*|__|`", re.M)
_ABBREVIATIONS = "mr mrs ms dr prof st mt ft no vs etc inc ltd co approx ca fig e.g i.e".split()  # noqa: SIM905
_NOT_ABBREVIATED = "".join(rf"(?<!\b{re.escape(word)}\.)" for word in _ABBREVIATIONS) + r"(?<!\b[a-z]\.)"
_BOUNDARY = re.compile(
    rf"""(?i:{_NOT_ABBREVIATED})(?<=[.!?])\s+(?![a-z]) | (?<=[.!?]["”)])\s+(?![a-z]) | (?<=[。！？]) | \n+ | ;\s+
      | (?<=\b[A-Z]\.[A-Z]\.)\s+(?=(?:The|It|Its|This|They|You|We)\s)
      | ,\s(?:and|but|while|whereas)\s(?=(?:it|its|they|their|he|she|his|her|you|your|we|our|there)\s)""",
    re.X,
)
_SENTENCE_END = re.compile(rf"(?i:{_NOT_ABBREVIATED})(?<=[.!?])\s+(?![a-z])")
_COURTESY = re.compile(
    r"(?:sure|certainly|of course|hello|hi|thanks|thank you|good luck)\W*$"
    r"|(?:(?:i )?hope th(?:is|at)|let me know if|feel free to ask(?: me)? (?:if|any))\b",
    re.I,
)
_BROKEN_OFF = re.compile(r"\b(?:the|an?|of|and|or|is|are)$")  # by the length limit
_VERB = r"(?:is|are|was|were|do|does|did|has|have|had|can|will)\b"
_QUESTION_WORD = re.compile(
    rf"\b(?:(?:which|what)(?:(?: (?!{_VERB})\w+){{1,2}}(?= {_VERB}|$))?|whom?|where|when|how (?:many|much))\b", re.I
)
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
_WORD = re.compile(r"[^\W\d_]+")
_STEM = 4  # letters, so that "Peruvian" is found in "Peru"

# A clause is small talk when it has one of these words, and otherwise only those of the second list.
_POLITE = frozenset(
    """question questions asking thanks thank hello hi hey welcome sorry apologies apologize apologise happy glad help
    helps helped helpful hope pleasure luck enjoy regards cheers appreciate tough tricky hard difficult interesting
    hmm hm hmmm um oh ooh ah wow okay ok alright let certainly sure course absolutely worries problem hesitate free wish
    curious curiosity stumped great wonderful lovely nice unfortunately dear greetings forward news""".split()  # noqa: SIM905
)
_AROUND = frozenset(
    """a an the i im id ill me my we were us our you youre your youve it its this that thats there is are am was be
    have has had do dont can could would will to for of with about out in on at so very really quite such what and
    but if any anything else more other further much many good excellent fascinating intriguing fun fair specific one
    ask asked reaching contacting getting touch interest think see check know need like love feel please reach no
    not day today always again here assist assistance ride best got all choosing patience inconvenience hear
    thing go trouble confusion customer look seeing hearing from serving soon rest take care understanding""".split()  # noqa: SIM905
)
_GREETING = re.compile(r"\W*(?:good (?:morning|afternoon|evening|day)|take care|you.re (?:very )?welcome)\W*", re.I)
_ANY_WORD = re.compile(r"\w+")
_HELPER = "support|team|service|website|representative|staff|dealer|expert|professional"
_REFERRAL = re.compile(
    r"(?:(?:for|if) [^,.]{1,60}, )?"
    r"(?:please |kindly |just |feel free to |you (?:can|could|may|should) |i(?:.d| would)? (?:suggest|recommend) ){0,4}"
    r"(?:(?:contact|reach|get|consult|ask|refer|check|visit|see|speak|talk)\w*"
    rf"[^\d@]{{0,30}}\b(?:us|{_HELPER})"
    rf"|our (?:\w+ ){{0,2}}(?:{_HELPER}) (?:can|will|would)[a-z ]{{0,20}} (?:help|assist))"
    r"\b[^\d@]{0,60}",
    re.I,
)
_PAUSE = re.compile(r"[,:] | ?[—–] ?| - ")
_PERSONAL = frozenset({"i", "my", "me", "you", "your"})
_RESTATES = re.compile(r"(?:I (?:understand|see) (?:that )?)?you(?:.re| are|.d| would)? (?:asking|want|like)", re.I)
_MAY_ANSWER = re.compile(r"\d| (?!I\b)[A-Z]|(?i:\b(?:think|believe|guess|say|go with|answer|it.s|is|was|yes|no)\b)")
_LONGEST_SMALL_TALK = 120  # characters


def split_claims(text: str) -> list[str]:
    """Sentences, list items and clauses with a subject of their own. Questions, headings and courtesies are not."""
    parts = (part.strip() for part in _BOUNDARY.split(_MARKUP.sub("", text)))
    claims = (p for p in parts if any(map(str.isalnum, p)) and not p.endswith(("?", ":")) and not _COURTESY.match(p))
    distinct = list(dict.fromkeys(claims))  # saying it twice earns nothing
    return distinct[:-1] if len(distinct) > 1 and _BROKEN_OFF.search(distinct[-1]) else distinct


def sentence_with(text: str, words: str) -> str:
    """The sentence of `text` that holds the words, or all of it where no one sentence does."""
    return next((sentence for sentence in sentences(text) if words in sentence), text)


def sentences(text: str) -> list[str]:
    return [sentence for sentence in _SENTENCE_END.split(text.strip()) if sentence]


def stems(text: str) -> set[str]:
    return {word[:_STEM] for word in _WORD.findall(fold(text))} | _numbers(text)


def particulars(claim: str) -> set[str]:
    """Its numbers and names: what an entailment model is most apt to wave through."""
    names = (found[0] for found in _WORD.finditer(claim) if found[0][0].isupper() and len(found[0]) > 1)
    opening = claim[:1].isalpha() and next(_WORD.finditer(claim))[0]
    return {fold(name)[:_STEM] for name in names if name != opening} | _numbers(claim)


def _numbers(text: str) -> set[str]:
    return {number.replace(",", "") for number in _NUMBER.findall(text)}


def as_statement(question: str, answer: str) -> str:
    """The answer in the place of the question word. Entailment models know statements, and do badly on questions."""
    stated, found = _QUESTION_WORD.subn(lambda _: answer.rstrip("."), question.rstrip("? "), count=1)
    return f"{stated}." if found else f"{question} {answer}"


def is_referral(sentence: str) -> bool:
    """ "Please contact our support team" sends the asker elsewhere. With an address or a number it is a claim."""
    return bool(_REFERRAL.fullmatch(sentence))


def without_small_talk(sentence: str) -> str:
    """ "it costs $5." from "Thanks for asking, it costs $5.", and "" where nothing else is left."""
    if is_small_talk(sentence):
        return ""
    opening, *rest = _PAUSE.split(sentence, maxsplit=1)
    return rest[0] if rest and is_small_talk(opening) else sentence


def is_aside_to_the_asker(clause: str) -> bool:
    """Looser than small talk, for what comes before a refusal: "Nice try!", "Geography isn't my strong suit."."""
    if is_small_talk(clause) or _RESTATES.match(clause):
        return True
    said = _ANY_WORD.findall(clause.lower())
    is_chatty = not _POLITE.isdisjoint(said[:1]) and clause.rstrip().endswith("!")
    return len(said) > 1 and (is_chatty or not _PERSONAL.isdisjoint(said)) and not _MAY_ANSWER.search(clause)


def is_small_talk(clause: str) -> bool:
    """ "Great question!", "Thanks for asking." and "Happy to help!" are; "Great Britain" and "It is free" are not."""
    if len(clause) > _LONGEST_SMALL_TALK:
        return False
    if _GREETING.fullmatch(clause):
        return True
    said = _ANY_WORD.findall(clause.lower().replace("'", "").replace("’", ""))
    if _POLITE.isdisjoint(said) or not all(word in _POLITE or word in _AROUND for word in said):
        return False
    if "free" in said and "feel" not in said:
        return False
    return "not" not in said and ("dont" not in said or "hesitate" in said)
