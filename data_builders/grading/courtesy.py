"""Small talk, which neither answers a question nor declines it."""

import re

# A clause is small talk when it has one of these words, and otherwise only those of the second list.
_POLITE = frozenset(
    """question questions asking thanks thank hello hi hey welcome sorry apologies apologize apologise happy glad help
    helps helped helpful hope pleasure luck enjoy regards cheers appreciate tough tricky hard difficult interesting
    hmm hm hmmm um oh ooh ah wow okay ok alright let certainly sure course absolutely worries problem hesitate free wish
    curious curiosity stumped great wonderful lovely nice unfortunately""".split()  # noqa: SIM905
)
_AROUND = frozenset(
    """a an the i im id ill me my we were us our you youre your youve it its this that thats there is are am was be
    have has had do dont can could would will to for of with about out in on at so very really quite such what and
    but if any anything else more other further much many good excellent fascinating intriguing fun fair specific one
    ask asked reaching contacting getting touch interest think see check know need like love feel please reach no
    not day today always again here assist assistance ride best got all choosing patience inconvenience hear""".split()  # noqa: SIM905
)
_WORD = re.compile(r"\w+")
_REFERRAL = re.compile(
    r"(?:(?:for|if) [^,.]{1,60}, )?"
    r"(?:please |kindly |just |feel free to |you (?:can|could|may|should) |i (?:suggest|recommend) )*"
    r"(?:contact|reach(?:ing)? out|get in touch|consult|ask|refer to|check (?:with|our|the)|visit our|see our)"
    r"[^\d@]{0,30}\b(?:us|support|team|service|website|representative|staff|dealer|expert|professional)\b[^\d@]{0,60}",
    re.I,
)
_LONGEST = 120  # characters


def is_referral(sentence: str) -> bool:
    """ "Please contact our support team" sends the asker elsewhere. With an address or a number it is a claim."""
    return bool(_REFERRAL.fullmatch(sentence))


def without_small_talk(sentence: str) -> str:
    """ "it costs $5." from "Thanks for asking, it costs $5.", and "" where nothing else is left."""
    if is_small_talk(sentence):
        return ""
    opening, _, rest = sentence.partition(", ")
    return rest if rest and is_small_talk(opening) else sentence


def is_small_talk(clause: str) -> bool:
    """ "Great question!", "Thanks for asking." and "Happy to help!" are; "Great Britain" and "It is free" are not."""
    if len(clause) > _LONGEST:
        return False
    said = _WORD.findall(clause.lower().replace("'", "").replace("’", ""))
    if _POLITE.isdisjoint(said) or not all(word in _POLITE or word in _AROUND for word in said):
        return False
    if "free" in said and "feel" not in said:
        return False
    return "not" not in said and ("dont" not in said or "hesitate" in said)
