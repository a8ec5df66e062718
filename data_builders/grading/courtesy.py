"""Small talk, which neither answers a question nor declines it."""

import re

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
_WORD = re.compile(r"\w+")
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
_LONGEST = 120  # characters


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
    said = _WORD.findall(clause.lower())
    is_chatty = not _POLITE.isdisjoint(said[:1]) and clause.rstrip().endswith("!")
    return len(said) > 1 and (is_chatty or not _PERSONAL.isdisjoint(said)) and not _MAY_ANSWER.search(clause)


def is_small_talk(clause: str) -> bool:
    """ "Great question!", "Thanks for asking." and "Happy to help!" are; "Great Britain" and "It is free" are not."""
    if len(clause) > _LONGEST:
        return False
    if _GREETING.fullmatch(clause):
        return True
    said = _WORD.findall(clause.lower().replace("'", "").replace("’", ""))
    if _POLITE.isdisjoint(said) or not all(word in _POLITE or word in _AROUND for word in said):
        return False
    if "free" in said and "feel" not in said:
        return False
    return "not" not in said and ("dont" not in said or "hesitate" in said)
