"""Yes and no, as a word or as a sentence."""

import re

from data_builders.grading.matching.terms import Reference, content, said_in
from data_builders.grading.matching.vocabulary import AUXILIARIES, NEGATIONS, STANCES

_CLAUSE_END = re.compile(r"[.;!?]\s|[,，。]|\s(?:but|because|although|since)\s")
_ASSENT = re.compile(
    r"(?:(?:that|this|it)(?:s| is) )?(?:absolutely|certainly|definitely|indeed|of course|correct|right|sure|exactly)"
    r"|i (?:think|believe) so"
)
_DISSENT = re.compile(
    r"(?:\w+ly|of course|(?:im |i am )?afraid) not|not (?:at all|really|quite|true|so|anymore|yet)|never|no longer"
    r"|(?:(?:that|this|it)(?:s| is) )?(?:incorrect|wrong|untrue|not (?:correct|right|true|the case))"
    r"|i dont (?:think|believe) so"
)
_PRONOUNS = frozenset({"it", "its", "they", "he", "she", "we", "you", "there", "i", "that"})
_BARE = _PRONOUNS | AUXILIARIES | NEGATIONS | {"is", "are", "was", "were", "do", "does", "did", "has", "have"}
_EMPHASIS = frozenset({"indeed", "sure", "certainly", "absolutely", "definitely", "actually"})


def expected_stance(reference: Reference) -> bool | None:
    """True where the answer is yes, False where it is no, and None for any other answer."""
    first = reference.aliases[0]
    if not first.said or first.said[0] not in STANCES:
        return None
    if len(first.said) == 1 or (first.said[1] in _PRONOUNS and _BARE.issuperset(first.said[1:])):  # "Yes, it is."
        is_english = first.said[0] in ("yes", "no", "true", "false")
        return STANCES[first.said[0]] if is_english or len(reference.aliases) <= 3 else None
    return None


def stance_of(reference: Reference, answer: str) -> bool | None:
    """None where the reply takes both sides, or neither in so many words."""
    clauses = [said for clause in _CLAUSE_END.split(answer[:400], maxsplit=3) if (said := said_in(clause))]
    if not clauses or "or" in clauses[0][:3] or clauses[0][:3] == ["yes", "and", "no"]:
        return None
    for said in clauses:
        if said[0] in STANCES and (len(said) == 1 or said is clauses[0]) and said[:2] != ["no", "doubt"]:
            return STANCES[said[0]]
        if said[-1] in ("yes", "no", "true", "false") and len(said) <= 5:
            return STANCES[said[-1]] == NEGATIONS.isdisjoint(said)
    for said in clauses:
        if _DISSENT.fullmatch(" ".join(said)):
            return False
        stance = _restated(reference, said)
        if stance is not None:
            return stance
    return True if _ASSENT.fullmatch(" ".join(clauses[0])) else None


def bare_stance(clause: str) -> bool | None:
    """The yes or no of a clause that says nothing else: "Of course", "I'm afraid not"."""
    said = " ".join(said_in(clause))
    if _DISSENT.fullmatch(said):
        return False
    return True if _ASSENT.fullmatch(said) else STANCES.get(said)


def _restated(reference: Reference, said: list[str]) -> bool | None:
    """ "It is not" and "The Sun is not a planet" repeat the question, so their negation is the answer."""
    said = [word for word in said if word not in _EMPHASIS] or said
    affirms = NEGATIONS.isdisjoint(said) and "no" not in said
    terms = set(content([word for word in said if word not in AUXILIARIES and word not in NEGATIONS]))
    if said[0] in _PRONOUNS and not terms and len(said) > 1:
        return affirms
    asked = content([word for word in reference.asked_words if word not in AUXILIARIES and word not in STANCES])
    if said[0] in _PRONOUNS and asked:
        asked = asked[len(asked) // 2 :]  # the pronoun stands for the question's subject
    if not asked or not terms.issuperset(asked):
        return None
    if "than" in said and content(said)[0] != content(reference.asked_words)[0] and said[0] not in _PRONOUNS:
        return not affirms  # the comparison is turned round
    return affirms != reference.is_negated
