"""What a reply that `match` rejects still has in common with the answer, as numbers for a classifier."""

import math
import re
from itertools import pairwise
from typing import NamedTuple

from rapidfuzz import fuzz, process

from data_builders.grading.matching.matcher import prepared
from data_builders.grading.matching.terms import Alias, Reference, content, said_in
from data_builders.grading.matching.vocabulary import KINDS, MONTHS
from data_builders.grading.text import is_number
from data_builders.records import Question

_READ = 600  # characters of a reply
_MOST_ALIASES = 40
_ALIKE = 75  # of 100; below this, two words have nothing to do with each other
_NAME = re.compile(r"\b[A-ZÀ-Þ]\w+")


class Resemblance(NamedTuple):
    alias: str  # the closest
    signals: dict[str, float]

    @property
    def is_another_answer(self) -> bool:
        """Another number or month, or a short reply that is another name, however alike: Austria for Australia."""
        signals = self.signals
        if signals["other_month"] or (signals["other_number"] and not signals["near_number"]):
            return True
        is_short = signals["reply_length"] <= math.log1p(3)
        return is_short and bool(signals["another_name"] or (signals["is_name"] and not signals["share"]))


def resemblance(question: Question, answer: str, share: float) -> Resemblance:
    """`share` is that of the answer's words which the matcher found."""
    reference, answer = prepared(question, answer[:_READ])
    said = said_in(answer)
    new = [term for term in content(said) if term not in reference.asked]
    scored = [(alias, _likeness(alias, reference, new)) for alias in reference.aliases[:_MOST_ALIASES]]
    alias, likeness = max(scored, key=lambda pair: _mean(list(pair[1].values())))
    found = [term for term, score in likeness.items() if score]
    missing = [term for term in likeness if term not in found]
    extra = [term for term in new if term not in alias.terms]
    is_name = alias.text.istitle()
    is_date = not MONTHS.isdisjoint(alias.said)
    asks_who = not {"who", "whose", "whom"}.isdisjoint(reference.asked_words)
    numbers = [term for term in alias.terms if is_number(term)]
    number_missing = any(map(is_number, missing))
    other_number = any(
        is_number(term) and any(len(term) == len(lost) for lost in missing if is_number(lost)) for term in extra
    )
    spelled = "".join(alias.said)
    signals = {
        "share": share,
        "likeness": _mean(list(likeness.values())),
        "any_word": bool(found),
        "only_kinds": bool(found) and KINDS.issuperset(found),
        "first_word": bool(found) and found[0] == next(iter(likeness)),
        "last_word": bool(found) and found[-1] == list(likeness)[-1],
        "words_found": math.log1p(len(found)),
        "words_missing": math.log1p(len(missing)),
        "letters_in_a_row": len(spelled) >= 6
        and not numbers
        and fuzz.partial_ratio(spelled, "".join(said)) >= 88
        and len("".join(said)) >= len(spelled),
        "says_nothing_else": bool(found) and not extra,
        "reply_length": math.log1p(len(new)),
        "answer_length": math.log1p(len(alias.terms)),
        "is_name": is_name,
        "is_description": alias.text.islower() and not numbers,
        "asks_who": asks_who,
        "asks_where": "where" in reference.asked_words,
        "surname": asks_who and is_name and bool(alias.terms) and alias.terms[-1] in found,
        "another_name": _has_another_name(alias, found, answer),
        "number_missing": number_missing,
        "other_number": other_number,
        "other_month": is_date
        and not (MONTHS - set(alias.said)).isdisjoint(said)
        and MONTHS.isdisjoint(set(alias.said) & set(said)),
        "vaguer_date": is_date and not other_number and any(len(term) == 4 and is_number(term) for term in found),
        "near_number": _has_near_number(missing, extra),
    }
    return Resemblance(alias.text, {name: float(value) for name, value in signals.items()})


def _likeness(alias: Alias, reference: Reference, new: list[str]) -> dict[str, float]:
    """For each of the alias's own words, how close the reply comes to it, from 0 to 1."""
    likeness = {}
    for term in [term for term in alias.terms if term not in reference.asked] or alias.terms:
        if term in new or len(term) < 4 or is_number(term):
            likeness[term] = float(term in new)
        else:
            closest = process.extractOne(term, new, scorer=fuzz.ratio, score_cutoff=_ALIKE)
            likeness[term] = closest[1] / 100 if closest else 0.0
    return likeness


def _has_another_name(alias: Alias, found: list[str], answer: str) -> bool:
    """A word of the answer stands right beside a name that the answer lacks: "Eleanor Roosevelt" for Franklin."""
    names = list(_NAME.finditer(answer))
    for first, second in pairwise(names):
        pair = content(said_in(f"{first[0]} {second[0]}")) if second.start() - first.end() == 1 else []
        if any(term in found for term in pair) and any(term not in alias.terms for term in pair):
            return True
    return False


def _has_near_number(missing: list[str], extra: list[str]) -> bool:
    """Within 2%. Years are left out, as nearly all of them are."""
    wanted, given = (
        [float(term) for term in terms if is_number(term) and len(term) != 4] for terms in (missing, extra)
    )
    return any(math.isclose(one, other, rel_tol=0.02) for one in wanted for other in given)


def _mean(values: list[float]) -> float:
    return sum(values) / len(values) if values else 0.0
