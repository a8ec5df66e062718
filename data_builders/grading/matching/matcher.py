"""The default matcher: is a reference answer asserted in the reply? It needs no model."""

import re
from typing import NamedTuple

from data_builders.grading.choices import choice
from data_builders.grading.matching.guesses import asserted_part, lists_guesses, names_a_rival
from data_builders.grading.matching.mentions import Mentions, has_letter, is_another
from data_builders.grading.matching.numeric import in_the_asked_scale, numeric, numeric_answers, shows_working
from data_builders.grading.matching.terms import (
    Alias,
    ReferenceTerms,
    expected_stance,
    reference_for,
    said_in,
    stance_of,
)
from data_builders.grading.matching.values import has_numeric_date, spell_dates, values_in, with_decimals
from data_builders.grading.matching.vocabulary import FUNCTION_WORDS, KINDS, MONTHS, QUALIFIERS
from data_builders.grading.replies import last_word
from data_builders.grading.text import UNSPACED, is_number, phrase
from data_builders.records import Question

ENOUGH = 0.6  # the share of an answer's words that must be present
_INITIALS = re.compile(r"\b(?:[A-Z]\.?){2,5}(?![A-Za-z])")
_GLUED = re.compile(r"[A-Z](?<=[a-z]{2}.)(?<!Mac.)(?=[a-z]{2})")  # pasted web text: "sung byAda Lee"


class Overlap(NamedTuple):
    share: float  # of the best alias's words
    alias: str
    settled: bool = False  # by a rule that a model should not overturn


def match(question: Question, answer: str) -> bool:
    return compare(question, answer).share >= ENOUGH


def compare(question: Question, answer: str) -> Overlap:
    main = question.answers[0]
    if question.choices:
        return Overlap(choice(question, answer), main, settled=True)
    if answer in question.answers or answer.removesuffix(".") in question.answers:
        return Overlap(1, main, settled=True)
    reference, answer = prepared(question, answer)
    if reference.is_one_number:
        answer = in_the_asked_scale(question, answer)
    said = said_in(answer)
    if not said and answer in reference.phrases:
        return Overlap(1, main, settled=True)
    if not said or (said == reference.asked_words and phrase(said) not in reference.phrases):
        return Overlap(0, main, settled=True)
    expected = expected_stance(reference)
    if expected is not None:
        stance = stance_of(reference, answer)
        return Overlap(stance == expected, main, settled=stance is not None or "or" in said[:3])
    first = reference.aliases[0].said
    if len(first) == 1 and is_number(first[0]) and _is_worked(reference, answer, said) and numeric_answers(question):
        return Overlap(numeric(question, answer), main, settled=True)

    reworded, conflicting = _in_the_references_units(reference, answer)
    if reworded != answer:
        answer, said = reworded, said_in(reworded)
    if phrase(said) in reference.phrases and not conflicting:
        return Overlap(1, main, settled=True)
    conflicting |= _years_of_another_day(reference, said)
    best = _best_alias(reference, answer, said, conflicting)
    if best.share < ENOUGH:
        return best
    asserted = asserted_part(reference, answer)
    if asserted != answer and _best_alias(reference, asserted, said_in(asserted), conflicting).share < ENOUGH:
        return Overlap(0, main, settled=True)
    if lists_guesses(reference, asserted) or names_a_rival(reference, question.wrong_answers, asserted):
        return Overlap(0, main, settled=True)
    return best


def prepared(question: Question, answer: str) -> tuple[ReferenceTerms, str]:
    """The reference, and what the reply settles on, both with their dates in words."""
    answer, aliases = last_word(answer), question.answers
    together = " | ".join(aliases)
    if has_numeric_date(together):
        aliases = tuple(spell_dates(alias, answer) for alias in aliases)
    if _GLUED.search(answer) and not _GLUED.search(together):
        answer = _GLUED.sub(r" \g<0>", answer)
    return reference_for(question.question, aliases), spell_dates(answer, together)


def _in_the_references_units(reference: ReferenceTerms, answer: str) -> tuple[str, set[str]]:
    """The reply with each value that equals an alias's in that alias's words, and the aliases that it contradicts."""
    if not reference.values:
        return answer, set()
    answer = with_decimals(answer)
    given = values_in(answer)
    rewordings: dict[tuple[int, int], str] = {}
    conflicting = set()
    for alias, wanted in reference.values:
        if any(value.text == wanted.text for value, _ in given):
            continue
        outcomes = [wanted.same(value) for value, _ in given]
        if True in outcomes:
            span = given[outcomes.index(True)][1]
            rewordings.setdefault((span.start, span.stop), wanted.text)
        elif False in outcomes:
            conflicting.add(alias.text)
    for (start, stop), text in sorted(rewordings.items(), reverse=True):
        answer = answer[:start] + text + answer[stop:]
    return answer, conflicting


def _years_of_another_day(reference: ReferenceTerms, said: list[str]) -> set[str]:
    """The alias "1988" beside "June 4, 1988" lets a reply be vaguer than the date, but not give another."""
    dates = [set(alias.said) for alias in reference.aliases if not MONTHS.isdisjoint(alias.said)]
    if not dates or "year" in reference.asked:
        return set()
    contradicted = set()
    for alias in reference.aliases:
        if len(alias.said) == 1 and alias.text in said and any(alias.text in date for date in dates):
            before = said[: said.index(alias.text)][-2:]
            given = {word for word in before if word in MONTHS or is_number(word)}
            if given & MONTHS and not any(given <= date for date in dates):
                contradicted.add(alias.text)
    return contradicted


def _best_alias(reference: ReferenceTerms, answer: str, said: list[str], conflicting: set[str]) -> Overlap:
    mentions = Mentions(reference, said, answer)
    best = Overlap(0, reference.aliases[0].text)
    ruled_out = bool(conflicting)
    for alias in reference.aliases:
        if alias.text in conflicting:
            continue
        share = _share(alias, reference, mentions, answer)
        if share <= best.share and not alias.letter:
            continue
        if is_another(alias, said, answer):
            ruled_out = True
        elif share > best.share:
            best = Overlap(share, alias.text)
            if share == 1:
                break
    return best._replace(settled=best.share < ENOUGH and (ruled_out or mentions.ruled_out))


def _is_worked(reference: ReferenceTerms, answer: str, said: list[str]) -> bool:
    """In a worked reply only the result counts, as the right number may turn up on the way to a wrong one."""
    if shows_working(answer) and ("=" in answer or MONTHS.isdisjoint(said)):
        return True
    asked = reference.asked_words
    return (
        len(asked) >= 18
        and sum(is_number(word) and len(word) != 4 for word in asked) >= 2
        and ("how" in asked or "total" in asked)
    )


def _share(alias: Alias, reference: ReferenceTerms, mentions: Mentions, answer: str) -> float:
    terms = alias.terms
    if not terms or (len(terms) == 1 and len(terms[0]) <= 2 and terms[0].isascii() and terms[0].isalpha()):
        return _named_literally(alias, reference, answer)
    places = mentions.places
    if mentions.joins(terms):
        return 1
    if len(terms) > 1 and _abbreviated(alias, reference, answer):
        return 0.9
    own = [term for term in terms if term not in reference.asked]
    if alias.letter in ("a", "i"):  # as words they are everywhere, so they are not among the terms
        if not has_letter(alias, mentions.said, answer):
            return 0
        if not own:
            return 1
    if not any(term in places for term in terms):
        return 0
    if not own:
        return mentions.asserts_asked(terms, answer)
    if (
        len(own) == 1
        and (terms[-1] != own[0] or is_number(own[0]))
        and not mentions.holds_run(terms)
        and mentions.replaces([term for term in terms if term not in own], terms, answer)
    ):
        return 0.5
    present = [term for term in own if mentions.asserts(term, terms)]
    if not present:
        return 0
    if UNSPACED.search(alias.text):
        return mentions.holds_run(terms)
    if alias.said[0] in ("a", "an") and len(terms) == 1 and mentions.counts_several(terms[0]):
        return 0  # "a week" is not "six weeks"
    present += [term for term in own if term not in present and mentions.misspells(term, terms)]
    missing = [term for term in own if term not in present and not (len(term) == 1 and term.isalpha() and len(own) > 2)]
    if not missing:
        return 1 if mentions.together(present, len(terms)) else 0.5
    share = len(present) / (len(present) + len(missing))
    asks_year_alone = "year" in reference.asked and reference.asked.isdisjoint(("month", "day"))
    if asks_year_alone and any(len(term) == 4 and is_number(term) for term in present):
        return ENOUGH if all(len(term) != 4 or not is_number(term) for term in missing) else min(share, 0.5)
    if any(map(is_number, missing)) or not MONTHS.isdisjoint(set(alias.said) - set(mentions.said)):
        return min(share, 0.5)
    if _is_person(alias, reference) and terms[-1] in present and mentions.gives_name(terms):
        return max(share, ENOUGH)
    is_list = "and" in alias.said and alias.text[0].isupper() and not mentions.says_only(terms)
    if is_list or not QUALIFIERS.isdisjoint(missing) or mentions.replaces(missing, terms, answer):
        return min(share, 0.5)
    if share < ENOUGH and _is_short_form(alias, present, reference, mentions):
        return ENOUGH
    return share


def _named_literally(alias: Alias, reference: ReferenceTerms, answer: str) -> bool:
    """ "US", "It", "The Who" and "Fe" are found only as written, since in lower case they are everywhere."""
    text = alias.text
    if not alias.said or text.islower() or text not in answer:
        return False
    literal = re.compile(rf"(?<![\w'’.-]){re.escape(text)}(?![\w'’+#-]|\.\w)")
    opens_sentence = len(alias.said) == 1 and alias.said[0] in FUNCTION_WORDS and (len(text) == 1 or text.istitle())
    for found in literal.finditer(answer):
        before = answer[max(0, found.start() - 8) : found.start()]
        if not before.endswith(("not ", "not the ")) and not (
            opens_sentence and (text == "I" or before.strip()[-1:] in ".!?")
        ):
            return not literal.search(reference.question)
    return False


def _abbreviated(alias: Alias, reference: ReferenceTerms, answer: str) -> bool:
    if not 2 <= len(alias.terms) <= 5 or not alias.text[0].isupper():
        return False
    initials = "".join(term[0] for term in alias.terms).upper()
    if initials not in answer and f"{initials[0]}.{initials[1]}" not in answer:
        return False
    if len(initials) == 2 and initials not in ("US", "UK"):
        return False
    wanted = ("US", "USA") if initials in ("US", "USA") else (initials,)
    return initials.lower() not in reference.asked_words and any(
        found.replace(".", "") in wanted for found in _INITIALS.findall(answer)
    )


def _is_short_form(alias: Alias, present: list[str], reference: ReferenceTerms, mentions: Mentions) -> bool:
    """The reply says nothing beyond the telling part of the answer: a surname, a town without its state, a number."""
    if all(term in KINDS or term in QUALIFIERS for term in present):
        return False
    terms = alias.terms
    if any(map(is_number, present)):
        return len(terms) <= 3 and MONTHS.isdisjoint(alias.said) and mentions.says_only(terms)
    if all(term in present or term in KINDS or term in reference.asked for term in terms):
        return mentions.says_only(terms)
    if ", " in alias.text and "where" in reference.asked_words:
        town = terms[: len(alias.text.partition(",")[0].split())]
        return all(term in present for term in town)
    ends_in_name = alias.text.split()[-1].istitle() and "and" not in alias.said and "," not in alias.text
    return mentions.says_only(terms) and (
        (ends_in_name and terms[-1] in present and "of" not in alias.said) or (len(present) >= 2 and len(terms) <= 4)
    )


def _is_person(alias: Alias, reference: ReferenceTerms) -> bool:
    plain = len(alias.terms) <= 4 and FUNCTION_WORDS.isdisjoint(alias.said) and alias.text.istitle()
    return plain and not {"who", "whose", "whom"}.isdisjoint(reference.asked_words)
