"""What a reply holds without asserting it: lists of guesses, hearsay, asides, and the ends of a range."""

import re
from collections.abc import Sequence

from data_builders.grading.matching.terms import ReferenceTerms, content, said_in, stem
from data_builders.grading.matching.vocabulary import COUNTRIES, FUNCTION_WORDS, MONTHS, NEGATIONS, UNIONS
from data_builders.grading.text import is_number, phrase

_SEPARATOR = re.compile(r"(,? or |,? and |[,;，、](?!\d{3})|(?<!\d)/|\n|\? |或者?|还是|\. (?=Or |Maybe |Perhaps ))")
_FULL_STOP = re.compile(r"(?<=\w{4})[.!] ")
_LINKS = frozenset({"and", "or", "it", "is", "its", "in", "the", "maybe", "perhaps", "also"})
_BULLET = re.compile(r"^\s*(?:\d{1,2}[.)]|[-*•])\s", re.M)
_HEDGE = re.compile(
    r"\b(?:either|maybe|perhaps|possibly|probably|could be|might be|may be|answer|think|guess|one of)\b", re.I
)
_PLURAL = re.compile(
    r"\b(?:are|were|name|list|some|all|do|two|three|four|five|members|sings?|sang|wrote|which \w{3,}[^\Wsu]s)\b", re.I
)
_EITHER = frozenset({"or", "?", ".", "/", "或", "或者", "还是"})
_CLAUSE_WORDS = frozenset({"is", "was", "are", "were", "in", "by", "who", "which", "as", "from", "to", "with"})
_STATES = COUNTRIES | UNIONS - {"us"}
_LONGEST_GUESS = 3  # words

_READ = 300  # characters; a longer reply has room to give several answers in earnest
_MAY_PASS = re.compile(r"[.!?;,(–—-] ?\w| (?:but|wh|al|and|near|north|south|east|west|ahead)")  # a quick test first
_BELIEF = r"(?:think|thought|believe|assume|say|said|guess|expect|claim|suppose|credit)"
_HEARSAY = re.compile(
    rf"""\b(?:(?:many|some|most|people|you\ (?:might|may|would)|i\ (?:first|initially))\ (?:\w+\ ){{0,2}}{_BELIEF}
        | (?:often|commonly|widely|popularly|sometimes)\ (?:{_BELIEF}|cited|attributed)
        | (?:common|popular)\ (?:guess|belief|answer)|tempting)""",
    re.I | re.X,
)
_MISTAKE = re.compile(r"mistaken|wrongly|erroneous|misconception|confused with|common mistake|^unlike |^contrary to")
_PAST = frozenset({"was", "were", "did", "used", "former", "formerly", "previously", "old"})
_CORRECTION = re.compile(r"It(?:['’]s| is| was) [A-Z\d]")
_CONCESSION = re.compile(r"\W*(?:although|though|while|despite)\b", re.I)
_TURN = re.compile(r"\b(?:but|however|actually|in fact|in reality|really|yet)\b", re.I)
_CLAUSE = re.compile(
    r"""(?<=\w\w[.!?])\s+ | ;\s | (?<!\d),\s | ,\s(?!\d) | \s\( | \s[-–—]\s | \s(?=(?:but|while|whereas|although)\s)
      | \s(?=and\s(?:\w+ed|was|is|has|had)\s) | \s(?=(?:near|(?:north|south|east|west)\w*\sof|ahead\sof)\s)""",
    re.X,
)
_ASIDE = re.compile(
    r"""\W*(?:while|whereas|although|though)\b
    | .*\b(?:near|close\ to|next\ to|(?:north|south|east|west)\w*\ of|(?:km|kilomet\w+|miles|hours|far)\ from|than
        | ahead\ of|behind|followed\ by|succeeded|preceded|replac(?:ed|ing)|beat(?:ing)?|defeat(?:ed|ing)
        | (?:friend|rival|contemporary|student|pupil|teacher|successor|predecessor|son|daughter
            |brother|sister)\ (?:of|to)
        | (?:inspired|influenced|admired)(?:\ by)?|style\ of|others?\ (?:\w+\ ){0,2}(?:include|are))\b""",
    re.X,
)
_NAME = re.compile(r"\b[A-ZÀ-Þ][\w'’]+")
_NUMBER = r"(?:\d{1,12}(?:[,.]\d{1,6}){0,4}|\b(?:one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve)\b)"
_RANGE = re.compile(
    rf"""(?P<between>between\s)(?P<low>{_NUMBER})\sand\s(?P<high>{_NUMBER})
      | (?<![\w/.,-])(?P<start>{_NUMBER})
        (?:\s?[-–]\s?(?=\d)|\s(?:to|until|through)\s)(?P<end>{_NUMBER})(?![\d/-])""",
    re.I | re.X,
)
_BOUND = re.compile(rf"\b(?:(?:before|after|prior to) \d{{4}}\b|(?:less|fewer|more) than {_NUMBER})", re.I)
_LASTED = re.compile(r"\b(?:lasted|ran|reigned|ruled|fought|served|lived|built|aired|took place)\b")
_STARTS = frozenset(map(stem, ["start", "begin", "began", "born", "first", "open", "found", "minimum"]))
_ENDS = frozenset(map(stem, ["end", "ended", "finish", "die", "died", "last", "close", "stop", "maximum"]))


def lists_guesses(reference: ReferenceTerms, answer: str) -> bool:
    """The answer stands among other short items: joined by "or", or at least three in a row."""
    parts = _SEPARATOR.split(_BULLET.sub("", answer))
    if len(parts) < 3:
        return False
    items: list[tuple[str, list[str]]] = []
    in_a_sentence = False
    for part in parts[::2]:
        said = said_in(_HEDGE.sub("", part))
        terms = content(said)
        own = [term for term in terms if term not in reference.asked or term in reference.terms]
        if len(own) > _LONGEST_GUESS:
            return False
        if len(own) < len(terms) or (items and not _CLAUSE_WORDS.isdisjoint(said)):
            in_a_sentence = True
        if own:
            items.append((phrase(said), own))
    others = [terms for _, terms in items if reference.terms.isdisjoint(terms)]
    if not others or len(items) < 2:
        return False
    marks = [mark.strip(", ") for mark in parts[1::2]]
    if in_a_sentence:  # there, "or" before a common noun mostly brings a synonym
        return any(
            mark == "or"
            and _is_name(after[:1])
            and _is_name(before.rpartition(" ")[2][:1])
            and _holds(reference, before) != _holds(reference, after)
            for before, mark, after in zip(parts[::2], marks, parts[2::2], strict=False)
        )
    if not _EITHER.isdisjoint(marks):
        return True
    if all(len(terms) == 1 and is_number(terms[0]) for _, terms in items):
        return True
    if _PLURAL.search(reference.question) or any(not MONTHS.isdisjoint(name.split()) for name, _ in items):
        return False
    countries = sum(name in COUNTRIES for name, _ in items)
    is_address = countries < 2 and (items[-1][0] in COUNTRIES or items[-1][0] in UNIONS)
    return not is_address and (len(others) >= 2 or (countries == len(items) and "and" not in marks))


def names_a_rival(reference: ReferenceTerms, wrong_answers: Sequence[str], answer: str) -> bool:
    """The reply is a known wrong answer or a string of names, or has the answer only beside another of its kind."""
    said = said_in(answer[: 10 * _READ])
    rivals = {phrase(said_in(wrong)) for wrong in wrong_answers} - reference.phrases
    if phrase(said) in rivals:
        return True
    if _PLURAL.search(reference.question) and "country" not in reference.asked_words:
        return False
    if _is_a_string_of_names(reference, answer, said):
        return True
    if not COUNTRIES.isdisjoint(reference.phrases):
        rivals |= _STATES - reference.phrases
    elif not UNIONS.isdisjoint(reference.phrases):
        rivals |= COUNTRIES
    if not rivals:
        return False
    asked = f" {' '.join(reference.asked_words)} "
    kinds, place = list[bool | None](), 0  # True for the answer, False for a rival, None for any other word
    while place < len(said):
        names = (" ".join(said[place : place + size]) for size in (4, 3, 2, 1))
        name = next((name for name in names if name in rivals or name in reference.phrases), said[place])
        if name in reference.phrases or (name in rivals and f" {name} " not in asked):
            kinds.append(name in reference.phrases)
        elif name not in _LINKS:
            kinds.append(None)
        place += name.count(" ") + 1
    mentions = [place for place, kind in enumerate(kinds) if kind]
    return bool(mentions) and all(False in kinds[max(0, place - 1) : place + 2] for place in mentions)


def _is_a_string_of_names(reference: ReferenceTerms, answer: str, said: list[str]) -> bool:
    """ "Lyon. Paris.", "Lyon and Paris" and "Lyon Nice Paris Lille" each try more than one."""
    if len(answer) > _READ or not all(word == "and" or _is_name(word[0]) for word in answer.split()):
        return False
    if not (FUNCTION_WORDS - {"and"}).isdisjoint(said) or not MONTHS.isdisjoint(said) or "," in answer:
        return False
    others = set(content(said)) - reference.terms - reference.asked
    is_joined = "and" in said and "who" not in reference.asked_words
    items = re.split(" and ", answer) if is_joined else _FULL_STOP.split(answer)
    is_other = [not _holds(reference, item) and not others.isdisjoint(content(said_in(item))) for item in items]
    is_parted = len(items) > 1 and any(is_other)
    return is_parted or len(others) > _LONGEST_GUESS or (bool(others) and all(map(is_number, said)))


def _holds(reference: ReferenceTerms, part: str) -> bool:
    return not reference.terms.isdisjoint(content(said_in(part)))


def _is_name(initial: str) -> bool:
    return initial.isupper() or initial.isdigit()


def asserted_part(reference: ReferenceTerms, answer: str) -> str:
    if reference.is_one_number and len(answer) <= 10 * _READ:
        answer = _BOUND.sub(" ", _RANGE.sub(lambda found: _asked_end(reference, found), answer))
    if len(answer) > _READ or not _MAY_PASS.search(answer):
        return answer
    clauses = _CLAUSE.split(answer.rstrip())
    if len(clauses) == 1:
        return answer
    kept = [clause for place, clause in enumerate(clauses) if not _is_hearsay(clause, clauses[place + 1 :])]
    if len(kept) > 1 and "used to be" in kept[0] and _PAST.isdisjoint(reference.asked_words) and _TURN.match(kept[1]):
        del kept[0]
    if kept and _gives_another(reference, kept[0]):
        kept = [kept[0], *(clause for clause in kept[1:] if not _is_aside(reference, kept[0], clause))]
        if _lists_its_choice_again(reference, kept):
            del kept[1:]
    elif len(kept) > 1 and _turns_to_another(reference, kept[0], kept[-1]):
        kept = [clause for clause in kept if not reference.asked.isdisjoint(content(said_in(clause)))]
    return answer if kept == clauses else ", ".join(kept)


def _is_hearsay(clause: str, following: list[str]) -> bool:
    if _MISTAKE.search(clause.lower()):
        return True
    is_opposed = _CONCESSION.match(clause) or any(_TURN.search(later.lower()) for later in following)
    is_corrected = bool(following) and _CORRECTION.match(following[0])
    return bool((is_opposed or is_corrected) and _HEARSAY.search(clause))


def _turns_to_another(reference: ReferenceTerms, first: str, last: str) -> bool:
    """ "Ottawa is lovely, but the capital is Toronto": only the last clause takes up the question."""
    if not (_CONCESSION.match(first) or _TURN.match(last)):
        return False
    said = said_in(last)
    is_on_topic = 2 * len(reference.asked.intersection(content(said))) >= len(reference.asked)
    return is_on_topic and NEGATIONS.isdisjoint(said) and _gives_another(reference, last)


def _gives_another(reference: ReferenceTerms, clause: str) -> bool:
    """The clause holds none of the answer, but a name or number of its own where the answer is one."""
    terms = content(said_in(clause))
    if not reference.terms.isdisjoint(set(terms) - reference.asked):
        return False
    if reference.is_one_number:
        is_year = len(reference.aliases[0].terms[0]) == 4
        return any(is_number(term) and (len(term) == 4) == is_year for term in set(terms) - reference.asked)
    names = content(said_in(" ".join(_NAME.findall(clause))))
    return reference.aliases[0].text[:1].isupper() and not reference.asked.issuperset(names)


def _lists_its_choice_again(reference: ReferenceTerms, clauses: list[str]) -> bool:
    """ "The capital is Lyon. The big cities are Lyon, Paris and Nice": the answer is only in a list of candidates."""
    first, *rest = (set(content(said_in(clause))) for clause in clauses)
    chosen = set(content(said_in(" ".join(_NAME.findall(clauses[0]))))) - reference.asked
    holding = [clause for clause in clauses[1:] if _holds(reference, clause)]
    is_listed = all(word == "and" or word[0].isupper() for clause in holding for word in clause.split())
    is_answered = 2 * len(first & reference.asked) >= len(reference.asked)
    return is_answered and is_listed and any(chosen <= terms for terms in rest) and "where" not in reference.asked_words


def _is_aside(reference: ReferenceTerms, first: str, clause: str) -> bool:
    """Once the first clause has given another answer, this one does not take the question up again."""
    said = said_in(clause)
    on_topic = reference.asked.intersection(content(said))
    answered = reference.asked.intersection(content(said_in(first)))
    if reference.is_one_number:
        return MONTHS.isdisjoint(said) and bool(answered) and not on_topic - answered and not _TURN.search(clause)
    if _ASIDE.match(clause):
        return "where" not in reference.asked_words and not on_topic - answered
    # "Sydney is the capital. Canberra is a small town."
    said = said[1:] if said[:1] == ["and"] else said
    is_about_it = said[0] not in FUNCTION_WORDS and stem(said[0]) in reference.terms if said else False
    is_answered = 2 * len(answered) >= len(reference.asked) or len(first.split()) <= 2
    return is_about_it and not on_topic and is_answered and "is" in said[1:4]


def _asked_end(reference: ReferenceTerms, found: re.Match[str]) -> str:
    """A range is no answer, unless it is a span of time and the question asks when that began or ended."""
    start, end = found["low"] or found["start"], found["high"] or found["end"]
    if found["between"] and not _LASTED.search(found.string, max(0, found.start() - 60), found.start()):
        return " "
    if not (len(start) == 4 and start.isdigit()):
        return " "
    if len(end) == 2:
        end = start[:2] + end
    if not _ENDS.isdisjoint(reference.asked):
        return end if _STARTS.isdisjoint(reference.asked) else found[0]
    if not _STARTS.isdisjoint(reference.asked):
        return start
    is_bare = len(found.string) < len(found[0]) + 20
    return " " if is_bare and end.isdigit() and int(end) > int(start) + 1 else found[0]
