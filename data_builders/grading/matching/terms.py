"""Questions and reference answers prepared for matching, and the yes or no that a reference or a reply states."""

import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise

from data_builders.grading.matching.values import Value, values_in, with_decimals
from data_builders.grading.matching.vocabulary import (
    AUXILIARIES,
    DISPENSABLE,
    FIELD_ENDINGS,
    FIELD_WORDS,
    FUNCTION_WORDS,
    NEGATIONS,
    SPELLINGS,
    STANCES,
)
from data_builders.grading.text import is_number, phrase, words

_BRACKETED = re.compile(r"\s\([^()]*\)")
_DESCRIBED_NAME = re.compile(
    r"(?:[Tt]he |[A-Z][a-z]+(?:ish|an|ese|ch) ){1,2}(?:[a-z]+ )?([a-z]{4,}) ((?:[A-Z][\w.]+ ?){1,3})(?:\(.*\))?"
)
_OPENING_NAME = re.compile(r"(?:In |At )?((?:[A-Z]\w{3,} ?){1,3})(?:, (?:as|because|although|but) |\. [A-Z]| - )")
_YEAR = re.compile("[12][0-9]{3}")
_SHORT_RANGE = re.compile(r"\b(1\d|20)(\d\d)\s?[-–/]\s?(\d\d)\b(?![-/]\d)")
_LETTER = re.compile(r"\w\w[ -]([A-Z])(?: [a-z]+)?$|^([A-Z])[ -][a-z]+$|^[a-z]{3,} ([a-z])$")  # "vitamin A", "B cell"
# A numeral of one letter can be told from a word or an initial only after a name: "Henry V", "Type I diabetes".
_NUMBERED = re.compile(r"((?:[A-Z]\w+ ){1,4})(I|V|X|1|5|10)( [a-z]+)?")
_ROMAN = {"I": "1", "V": "5", "X": "10", "1": "I", "5": "V", "10": "X"}
# Pasted web text glues footnote marks to years: "May 5, 20181."
_FOOTNOTED_YEAR = re.compile(r"((?:[a-z] \d\d?,| in|[a-z]ber|uary) (?:1[5-9]|20)\d\d)[1-9]{1,2}(?=\.(?!\d)|$)")
_VALUE_WORDS = frozenset({"half", "quarter", "noon", "midday", "midnight"})
_ENDINGS = (("ies", "y"), ("ing", ""), ("ed", ""), ("es", ""), ("ss", "ss"), ("s", ""))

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


@lru_cache(maxsize=1 << 17)
def stem(word: str) -> str:
    """One form for a word's plural, tense and British spelling. It need not be a word."""
    word = SPELLINGS.get(word, word)
    if len(word) < 4 or not word.isascii() or is_number(word):
        return word
    for ending, replacement in _ENDINGS:
        if word.endswith(ending) and len(word) - len(ending) >= (3 if ending[-1] == "s" else 4):
            word = word[: -len(ending)] + replacement
            break
    if len(word) > 4:
        if word.endswith(("tr", "br", "tre", "bre")):
            word = word.removesuffix("e")[:-1] + "er"
        word = word.replace("sulph", "sulf").replace("our", "or").replace("iz", "is").replace("ae", "e")
        if word[-1] == word[-2] != "s":
            word = word[:-1]
    return word.removesuffix("e") if len(word) > 4 or word[-2:] in ("se", "xe") else word


def said_in(text: str) -> list[str]:
    """The text's words, with ranges of years written out and fractions as decimals."""
    if _YEAR.search(text):
        if "-" in text or "–" in text or "/" in text:
            text = _SHORT_RANGE.sub(r"\1\2 \1\3", text)
        text = _FOOTNOTED_YEAR.sub(r"\1", text)
    return words(with_decimals(text))


def content(said: list[str]) -> list[str]:
    return [stem(word) for word in said if word not in FUNCTION_WORDS]


@dataclass(slots=True)
class Alias:
    text: str
    said: list[str]
    terms: list[str]  # stems, without function words
    letter: str  # the one that tells it from its like, as in "hepatitis A"; otherwise ""


def _forms(alias: str) -> list[str]:
    """The alias, and its core where it explains itself: "Mercury (planet)", "Ada, who ...", "the poet Ada"."""
    forms = [alias]
    if "(" in alias or ", wh" in alias:
        forms.append(_BRACKETED.sub("", alias).partition(", wh")[0])
    if (
        alias.count(" ") >= 2
        and (described := _DESCRIBED_NAME.fullmatch(alias[:200]))
        and described[1] not in FUNCTION_WORDS
    ):
        forms.append(described[2])
    if alias.count(" ") >= 10 and (opening := _OPENING_NAME.match(alias)):
        forms.append(opening[1])
    if " or " in alias and all(" " in side for side in alias.split(" or ")) and not alias[0].isupper():
        forms += alias.split(" or ")
    if numbered := _NUMBERED.fullmatch(alias):
        forms.append(f"{numbered[1]}{_ROMAN[numbered[2]]}{numbered[3] or ''}")
    return forms


def _field_forms(alias: str) -> list[str]:
    """ "physicist" for "physics", and the reverse. Most of the forms are no words, and do no harm."""
    forms = []
    for endings in FIELD_ENDINGS:
        for old, new in (endings, endings[::-1]):
            if alias.endswith(old) and len(alias) - len(old) + len(new) >= 3:
                forms.append(alias.removesuffix(old) + new)
    return forms


def _alias(text: str, said: list[str]) -> Alias:
    needed = [word for word in said if word not in DISPENSABLE]
    lettered = _LETTER.search(text[-40:]) if len(said) > 1 and min(map(len, said)) == 1 else None
    letter = lettered[lettered.lastindex or 0].lower() if lettered else ""
    if letter not in said:
        letter = ""
    if letter in ("a", "i") and (said[0] == letter or said[said.index(letter) - 1] in FUNCTION_WORDS):
        letter = ""  # "A dog", "The King and I"
    return Alias(text, said, content(needed) or content(said), letter)


class ReferenceTerms:
    """Each part is worked out on first use, as most short replies are settled without it."""

    def __init__(self, question: str, answers: tuple[str, ...]) -> None:
        self.question = question
        self.aliases: list[Alias] = []
        self.phrases: set[str] = set()
        asks_field = not FIELD_WORDS.isdisjoint(question.lower().rstrip("?. ").split())
        for text in answers:
            forms = _forms(text)
            if asks_field and text.count(" ") <= 1:
                forms += _field_forms(text.lower())
            for form in forms:
                said = said_in(form)
                if (whole := phrase(said) or form.strip()) not in self.phrases:
                    self.phrases.add(whole)
                    self.aliases.append(_alias(form.strip(), said))
        self.terms = {term for alias in self.aliases for term in alias.terms}
        self.long_terms: dict[str, list[str]] = {}  # by their first two letters
        for term in sorted(self.terms):
            if len(term) >= 6:
                self.long_terms.setdefault(term[:2], []).append(term)
        self.joined = {"".join(alias.terms) for alias in self.aliases} - {""}

    @cached_property
    def is_one_number(self) -> bool:
        """The main answer is one number, with or without a unit, and no alias is a range or a date."""
        said = self.aliases[0].said
        if not (0 < len(said) <= 2 and is_number(said[0])):
            return False
        return all(sum(map(is_number, alias.said)) <= 1 for alias in self.aliases)

    @cached_property
    def values(self) -> list[tuple[Alias, Value]]:
        """The times, measures and shares in short answers. A whole number alone is compared as a word."""
        found = []
        for alias in self.aliases:
            if len(alias.said) <= 6 and any(is_number(word) or word in _VALUE_WORDS for word in alias.said):
                values = values_in(with_decimals(alias.text))
                found += [(alias, value) for value, _ in values if not value.text.replace(",", "").isdigit()]
        return found

    @cached_property
    def asked_words(self) -> list[str]:
        return said_in(self.question)

    @cached_property
    def asked(self) -> frozenset[str]:
        return frozenset(content(self.asked_words))

    @cached_property
    def asked_pairs(self) -> frozenset[tuple[str, str]]:
        terms = content(self.asked_words)
        return frozenset(pairwise(terms))

    @cached_property
    def is_negated(self) -> bool:
        return not NEGATIONS.isdisjoint(self.asked_words)

    @cached_property
    def alternatives(self) -> frozenset[str]:
        """The words on either side of "or": the options in "Is it Jupiter or Saturn?"."""
        said = [word for word in self.asked_words if word == "or" or word not in FUNCTION_WORDS]
        around = (said[max(0, n - 1) : n + 2] for n, word in enumerate(said) if word == "or")
        return frozenset(term for three in around for term in content(three))


reference_for = lru_cache(maxsize=2048)(ReferenceTerms)


def expected_stance(reference: ReferenceTerms) -> bool | None:
    """True where the answer is yes, False where it is no, and None for any other answer."""
    first = reference.aliases[0]
    if not first.said or first.said[0] not in STANCES:
        return None
    if len(first.said) == 1 or (first.said[1] in _PRONOUNS and _BARE.issuperset(first.said[1:])):  # "Yes, it is."
        is_english = first.said[0] in ("yes", "no", "true", "false")
        return STANCES[first.said[0]] if is_english or len(reference.aliases) <= 3 else None
    return None


def stance_of(reference: ReferenceTerms, answer: str) -> bool | None:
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


def _restated(reference: ReferenceTerms, said: list[str]) -> bool | None:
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
