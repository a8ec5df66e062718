"""Where a reply uses a reference's words, whether it asserts them, and whether one word makes them another thing."""

import re
from functools import cached_property
from string import ascii_lowercase

from rapidfuzz.distance import OSA, Indel, Prefix

from data_builders.grading.matching.terms import Alias, ReferenceTerms, stem
from data_builders.grading.matching.vocabulary import (
    CONTRASTS,
    COUNTRIES,
    FUNCTION_WORDS,
    MONTHS,
    NEGATIONS,
    QUALIFIERS,
)
from data_builders.grading.text import fold, is_number

_CAPITALISED = re.compile(r"\b[A-ZÀ-Þ]\w+")
_SUFFIXES = {"", "n", "an", "al", "ic", "er", "ist", "ism", "y", "ion", "on", "a", "ia", "um", "ern", "ly"}
_PREDICATE = re.compile(r"\b(?:is|was|by|after|from|called|as|with) (?:the )?[\"“]?([A-ZÀ-Þ]\w+)")
_KOREAN_PARTICLE = re.compile(
    "(?:입니다|이에요|예요|이다|이었다|였다|였습니다|이었습니다|에서|에|은|는|이|가|을|를|의|다)$"
)
_COPULAS = ("is", "was", "are", "were", "ist", "did", "does")
_DENIALS = ("wrong", "incorrect")
_MOST_PLACES = 50  # of one word; keeps a reply that repeats itself linear

_LABELS = frozenset(ascii_lowercase) | {str(number) for number in range(1, 21)}
_SKIPPED = ("the", "than")
_GIVEN_NAMES = r"\b((?:[A-Z](?:\.\s?|\s|[a-z]+\s)){2,4})"


def _is_variant(word: str, other: str) -> bool:
    """A letter more or less inside a long word, or another ending on a long root. Austria is not Australia."""
    if word[-1] == other[-1] and abs(len(word) - len(other)) == 1 and OSA.distance(word, other) == 1:
        return True
    root = Prefix.similarity(word, other)
    return root >= 6 and word[root:] in _SUFFIXES and other[root:] in _SUFFIXES


def _is_form_of(name: str, other: str) -> bool:
    if min(len(name), len(other)) <= 2 or name[:3] != other[:3]:
        return False
    return name.startswith(other) or other.startswith(name) or OSA.distance(name, other) == 1


class Mentions:
    def __init__(self, reference: ReferenceTerms, said: list[str], answer: str) -> None:
        self.reference = reference
        self.answer = answer
        self.said = said
        self.index = [n for n, word in enumerate(said) if word not in FUNCTION_WORDS]  # from terms to said
        self.terms = [self._as_in_reference(stem(said[n])) for n in self.index]
        self.places: dict[str, list[int]] = {}
        for place, term in enumerate(self.terms):
            if term in reference.terms and len(self.places.setdefault(term, [])) < _MOST_PLACES:
                self.places[term].append(place)
        self.ruled_out = False  # an answer was there, but negated, echoed or part of another name

    def _as_in_reference(self, term: str) -> str:
        if "가" <= term[0] <= "힣" and term not in self.reference.terms:
            bare = _KOREAN_PARTICLE.sub("", term)
            return bare if bare in self.reference.terms else term
        if len(term) >= 6 and term not in self.reference.terms and not is_number(term):
            for wanted in self.reference.long_terms.get(term[:2], ()):
                if _is_variant(term, wanted) and term not in self.reference.asked:
                    return wanted
        return term

    def asserts(self, term: str, alias: list[str]) -> bool:
        return any(self._stands(place, alias) for place in self.places.get(term, ()))

    def asserts_asked(self, alias: list[str], answer: str) -> bool:
        """For an answer that the question contains: it must be said apart from the question's own wording."""
        pairs, terms = self.reference.asked_pairs, self.terms
        self.ruled_out = True
        for start in self.places.get(alias[0], ()):
            end = start + len(alias)
            if terms[start:end] != alias or not self._stands(start, alias):
                continue
            before, after = terms[start - 1] if start else "", terms[end] if end < len(terms) else ""
            options = self.reference.alternatives
            if not options.isdisjoint(alias):
                return options.difference(alias).isdisjoint(terms[:start]) and not self._offered(end)
            is_echo = ((before, alias[0]) in pairs and not self._is_agent(start)) or (alias[-1], after) in pairs
            if not is_echo and not self._names_another(end, answer):
                return True
            if end == len(terms) and self.places[alias[0]][0] < start:
                return True
        return False

    def _is_agent(self, place: int) -> bool:
        """ "Made by Fiat" does not repeat "Who made the Fiat Uno?", though only function words tell them apart."""
        between = self.said[self.index[place - 1] + 1 : self.index[place]]
        return "by" in between and "by" not in self.reference.asked_words

    def _names_another(self, end: int, answer: str) -> bool:
        """What looked like the answer was the subject: "Luxembourg's capital is Brussels"."""
        for found in _PREDICATE.finditer(answer[:300]):
            name = stem(fold(found[1]))
            if name not in self.reference.asked and name not in self.reference.terms:
                return name in self.terms[end : end + 6]
        return False

    def _offered(self, end: int) -> bool:
        following = self.index[end - 1] + 1
        return self.said[following : following + 1] == ["or"]

    def _stands(self, place: int, alias: list[str]) -> bool:
        start, end = place, place + 1
        while start and place - start < len(alias) and self.terms[start - 1] in alias:
            start -= 1
        while end < len(self.terms) and end - place < len(alias) and self.terms[end] in alias:
            end += 1
        first, last = self.index[start], self.index[end - 1]
        before = self.said[self.index[start - 1]] if start else ""
        adjacent = bool(start) and self.index[start - 1] == first - 1
        after = self.said[last + 1 : last + 4]
        asked = self.reference.asked
        qualified = before in QUALIFIERS or (before, self.terms[start]) == ("northern", "ireland")
        if self.said[first] in ("africa", "asia", "europe"):  # West Africa is in Africa
            qualified = (before, self.said[first]) == ("south", "africa")
        renamed = adjacent and qualified and before not in asked and before not in self.reference.terms
        negated = (before in NEGATIONS and first - self.index[start - 1] <= 3) or (
            first > 1 and self.said[first - 2 : first] in (["rather", "than"], ["instead", "of"], ["no", "longer"])
        )
        if before in NEGATIONS and f"{before}. " in self.answer:
            negated = False  # it closes the sentence before
        if after and not negated and not self.reference.is_negated:
            denial = after[1:] if after[0] in _COPULAS else after if after[0] in ("isnt", "wasnt", "didnt") else []
            about = self.terms[end + 1] if end + 1 < len(self.terms) else "answer"
            negated = bool(denial) and (
                denial[0] in _DENIALS
                or (denial[0] in NEGATIONS and (about in asked or about in ("answer", "correct", "right")))
            )
        if len(alias) == 1 and not renamed:
            renamed = self._starts_longer_name(last)
        if renamed or (negated and (adjacent or not self.reference.is_negated)):
            self.ruled_out = True
            return False
        return True

    def _starts_longer_name(self, place: int) -> bool:
        """Guinea-Bissau is not Guinea, and Mexico City is no country."""
        word, following = self.said[place], "".join(self.said[place + 1 : place + 2])
        if not following or stem(following) in self.reference.asked | self.reference.terms:
            return False
        if following == "city":
            return not self.reference.asked.isdisjoint(("country", "stat"))
        return word in COUNTRIES and f"{word}-{following}".title() in self.answer

    def joins(self, alias: list[str]) -> bool:
        """The answer is there but spaced differently: "Spider-Man" and "Spiderman"."""
        whole = "".join(alias)
        place = self._joined.get(whole)
        if place is None or len(whole) < 5 or any(map(is_number, alias)):
            return False
        return (
            self.terms[place : place + len(alias)] != alias
            and not self.reference.asked.issuperset(alias)
            and (self.terms[place] not in self.reference.asked and self._stands(place, alias))
        )

    @cached_property
    def _joined(self) -> dict[str, int]:
        wanted, terms = self.reference.joined, self.terms
        found = {term: n for n, term in enumerate(terms) if term in wanted}
        return found | {both: n for n in range(len(terms) - 1) if (both := terms[n] + terms[n + 1]) in wanted}

    def holds_run(self, alias: list[str]) -> bool:
        starts = self.places.get(alias[0], ())
        return any(
            self.terms[n : n + len(alias)] == alias and self.terms[max(0, n - 2) : n] != ["不", "是"] for n in starts
        )

    def together(self, present: list[str], length: int) -> bool:
        """The parts of a date or of a number with its unit must stand near each other."""
        if len(present) < 2 or length > 4 or not any(map(is_number, present)) or MONTHS.isdisjoint(self.said):
            return True
        return any(
            all(
                any(abs(place - anchor) <= length + 2 for place in self.places.get(term, [anchor]))
                for term in present[1:]
            )
            for anchor in self.places[present[0]]
        )

    def replaces(self, missing: list[str], alias: list[str], answer: str) -> bool:
        """Another name stands where the missing word should: "University of New Mexico" for "... New York"."""
        if "".join(alias) in self._joined:
            return False
        names = None
        for n, term in enumerate(alias):
            if term not in missing:
                continue
            for step in (-1, 1):
                for place in self.places.get(alias[n - step], ()) if 0 <= n - step < len(alias) else ():
                    if 0 <= place + step < len(self.terms) and abs(self.index[place + step] - self.index[place]) == 1:
                        other = self.terms[place + step]
                        names = names or {stem(fold(name)) for name in _CAPITALISED.findall(answer)}
                        if other in names and other not in alias and other[:3] != term[:3]:
                            return True
        return False

    def says_only(self, alias: list[str]) -> bool:
        return all(term in alias or term in self.reference.asked for term in self.terms)

    def gives_name(self, alias: list[str]) -> bool:
        """The surname, just after a form of one of the given names: "Greg Wise" for "Matthew Gregory Wise".

        The initials of all the given names do as well.
        """
        for place in self.places.get(alias[-1], ()):
            for other in self.terms[max(0, place - 2) : place]:
                if any(_is_form_of(name, other) for name in alias[:-1]):
                    return True
            before = self.terms[max(0, place - len(alias) + 1) : place]
            if len(alias) > 2 and [name[0] for name in before] == [name[0] for name in alias[:-1]]:
                return any(len(name) == 1 for name in before)
        return False

    def counts_several(self, term: str) -> bool:
        before = (self.terms[place - 1] if place else "1" for place in self.places[term])
        return all(is_number(word) and word != "1" for word in before)

    def misspells(self, term: str, alias: list[str]) -> bool:
        """Next to a word that is right, a letter too many or too few is forgiven even in a short word."""
        n = alias.index(term)
        for step in (-1, 1):
            for place in self.places.get(alias[n - step], ()) if 0 <= n - step < len(alias) else ():
                other = self.terms[place + step] if 0 <= place + step < len(self.terms) else ""
                alike = min(len(other), len(term)) >= 3 and other[:2] == term[:2] and not is_number(term)
                if alike and Indel.distance(other.rstrip("s"), term.rstrip("s")) == 1:
                    return True
        return False


def is_another(alias: Alias, said: list[str], answer: str) -> bool:
    """The reply has the answer's words, but with the opposite of one, another letter, or other initials."""
    if len(alias.said) < 2:
        return False
    own = [word for word in alias.said if word not in _SKIPPED]
    for place, word in enumerate(own):
        rivals = _LABELS if word == alias.letter else CONTRASTS.get(word)
        if alias.text.startswith("A ") and len(own) == 2 and word == "a":  # an article, or the key of "A minor"
            rivals = frozenset(ascii_lowercase) - {"s", "i"}
        if rivals is None:
            continue
        neighbours = {stem(other) for other in own[max(0, place - 1) : place + 2] if other != word}
        beside = _beside(neighbours, said, answer)
        if stem(word) in beside:
            continue
        if not beside.isdisjoint(set(map(stem, rivals)) - set(map(stem, own))) and not _has_synonym(word, beside):
            return True
    return _other_initials(alias, answer)


def has_letter(alias: Alias, said: list[str], answer: str) -> bool:
    """A label such as the A of "vitamin A" counts beside its word, or as a capital that opens no sentence."""
    if alias.letter in _beside(set(alias.terms) - {alias.letter}, said, answer):
        return True
    capital = alias.letter.upper()
    return said == [alias.letter] or bool(re.search(rf"(?<=[\w,:] ){capital}(?![\w'’])(?! [a-z]{{3}})", answer))


def _beside(anchors: set[str], said: list[str], answer: str) -> set[str]:
    said = [word for word in said if word not in _SKIPPED]
    found = set()
    for place, word in enumerate(said):
        if stem(word) not in anchors:
            continue
        before, after = said[place - 1] if place else "", said[place + 1] if place + 1 < len(said) else ""
        if before not in ("a", "i") or f"{before.upper()} {word}" in answer[1:]:  # otherwise an article or a pronoun
            found.add(stem(before))
        found.add(stem(after))
    return found


def _has_synonym(word: str, beside: set[str]) -> bool:
    """64 CE is 64 AD, even where the reply also has 64 BC."""
    return any(stem(other) in beside for other, rivals in CONTRASTS.items() if rivals == CONTRASTS.get(word))


def _other_initials(alias: Alias, answer: str) -> bool:
    """George W. Bush is not George H. W. Bush. A name with fewer initials at the end is the same person."""
    *given, surname = alias.text.replace(".", ". ").split() or [""]
    if not 2 <= len(given) <= 3 or not all(name.istitle() for name in given) or surname not in answer:
        return False
    if not FUNCTION_WORDS.isdisjoint(fold(name) for name in given if len(name) > 2):
        return False
    wanted = "".join(name[0] for name in given)
    others = []
    for found in re.finditer(_GIVEN_NAMES + re.escape(surname), answer[:1000]):
        names = found[1].replace(".", ". ").split()
        if given[0] in names and (len(given[-1]) == 2 or len(names[-1]) == 2):
            others.append("".join(name[0] for name in names[names.index(given[0]) :]))
    return bool(others) and not any(wanted.startswith(other) or other.startswith(wanted) for other in others)
