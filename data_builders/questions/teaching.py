"""Splits for teaching new facts: a fact is tested in a wording that nothing trains on, and apart from the untaught."""

import random
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

from data_builders.errors import InputError
from data_builders.questions.identity import FILLER, question_id, wordings
from data_builders.questions.splits import Splits
from data_builders.records import Question, stable_hash

_WORD = re.compile(r"[^\W_]+")
_INSIDE = re.compile(r"(?<=[^.?!:\s])\s+[\"'(]?([^\W_]+)")
TRIES = 10
TAUGHT, MODEL_REWORDED, UNTAUGHT = "taught", "taught_model_reworded", "untaught"
HELD_SHARE = 0.2  # of the taught facts, whose kept-back wording goes to validation, and as many to any calibration
HELD_ONE_IN = 7  # of the rows, whose near misses fill a split that is empty

Texts = Mapping[str, Sequence[str]]  # by question id


def made_up_questions(
    taught: Sequence[Question], real: Sequence[Question], each: int, seed: int, *, only_names: bool = False
) -> Iterator[Question]:
    """The rarest word of a taught question is replaced: a name by parts of two names, a plain word by another's.

    None equals a wording in `real`, and no new name is a word of one.
    """
    frequency = Counter(word for question in real for word in set(map(str.casefold, _words(question))))
    taken = {key for question in real for key in wordings(question)}
    found = [(question, _subject(question, frequency)) for question in taught]
    subjects = [(question, subject) for question, subject in found if subject]
    if only_names:  # a sentence's first word has a capital whatever it is
        inside = {word for question in real for word in _INSIDE.findall(question.question)}
        inside |= {word for question in real for text in question.paraphrases for word in _INSIDE.findall(text)}
        subjects = [(question, subject) for question, subject in subjects if _is_name(subject) and subject in inside]
    pools = {kind: [word for _, word in subjects if _is_name(word) == kind] for kind in (True, False)}
    for question, subject in subjects:
        rng = random.Random(f"{seed} {question.id}")
        pattern = re.compile(rf"(?<![^\W_]){re.escape(subject)}(?![^\W_])")
        texts = [text for text in (question.question, *question.paraphrases) if pattern.search(text)]
        pool, made = pools[_is_name(subject)], 0
        if only_names:  # a code is not like a name
            pool = [word for word in pool if word.isalpha() == subject.isalpha()]
        for _ in range(TRIES * each):
            word = _spliced(rng.choice(pool), rng.choice(pool), rng) if _is_name(subject) else rng.choice(pool)
            text = pattern.sub(word, texts[made % len(texts)])
            key = question_id(text, None, (), ())
            if made < each and key not in taken and not (_is_name(subject) and word.casefold() in frequency):
                taken.add(key)
                made += 1
                yield Question(key, text, answerable=False, topic=question.topic)


def _words(question: Question) -> list[str]:
    return _WORD.findall(" ".join((question.question, *question.paraphrases)))


def _subject(question: Question, frequency: Counter[str]) -> str | None:
    """Of the words that the most wordings have, the one that the fewest other questions have."""
    own = Counter(
        word for word in _words(question) if word.casefold() not in FILLER and (len(word) > 2 or word.isdigit())
    )
    wordings_count = 1 + len(question.paraphrases)
    return min(
        own, key=lambda word: (2 * own[word] <= wordings_count, frequency[word.casefold()], -len(word)), default=None
    )


def _is_name(word: str) -> bool:
    return not word.isalpha() or not word.islower()


def _spliced(first: str, second: str, rng: random.Random) -> str:
    if any(map(str.isdigit, first)):
        return "".join(str(rng.randrange(10)) if character.isdigit() else character for character in first)
    share = rng.uniform(0.3, 0.7)
    return first[: max(1, round(share * len(first)))] + second[max(1, round(share * len(second))) :]


def teaching_splits(
    splits: Splits, rewrites: Texts, made_up: int, max_test: int | None, seed: int, near_misses: Texts | None = None
) -> Splits:
    """What `splits` holds out is never taught, so the right reply to it is to abstain.

    With `near_misses`, only names are made up: a changed plain word seldom gives a question that anyone would ask.
    """
    train, held = [], dict[str, list[Question]]()
    facts = sorted((q for q in splits.train if q.answerable), key=lambda q: stable_hash(seed, "kept back", q.id))
    unanswered = [fact.question for fact in facts if not fact.answers]
    if unanswered:
        raise InputError(f"`teach` needs an answer to every question, and {unanswered[0]!r} has none.")
    others = {q.id: _distinct(q, (*rewrites.get(q.id, ()), *q.paraphrases)) for q in facts}
    first_used = {}  # a wording that two facts share is not new to either
    for fact in facts:
        for key in wordings(replace(fact, paraphrases=tuple(others[fact.id]))):
            first_used[key] = key not in first_used
    testable = [q for q in facts if others[q.id] and first_used[_reworded(q, others[q.id][-1]).id]]
    cut = max(1, round(HELD_SHARE * len(testable)))
    places = ["validation"] * cut
    if splits.calibration:
        places += ["calibration"] * cut
    for number, fact in enumerate(testable):
        wording = others[fact.id].pop()
        test_set = TAUGHT if wording in fact.paraphrases else MODEL_REWORDED
        held.setdefault(places[number] if number < len(places) else test_set, []).append(_reworded(fact, wording))
    for fact in facts:
        *taught, probe = fact.question, *others[fact.id]
        train.append(replace(fact, question=probe, paraphrases=tuple(taught)))

    never_taught = list(chain(splits.validation, splits.calibration, *splits.tests.values()))
    real = list(chain(splits.train, never_taught, *held.values()))
    invented = list(made_up_questions(train, real + train, made_up, seed, only_names=near_misses is not None))
    given = [question for question in splits.train if not question.answerable]
    if near_misses is not None:
        taken = {key for question in (*real, *train, *invented) for key in wordings(question)}
        splits, trained = _with_near_misses(splits, facts, near_misses, taken)
        invented += trained
    tests = {name: held[name][:max_test] for name in (TAUGHT, MODEL_REWORDED) if name in held}
    tests |= {
        untaught_name(name): _untaught(questions, rewrites) for name, questions in splits.tests.items() if questions
    }
    withheld = sum(question.answerable for question in never_taught)
    note = (
        f"Teaching {len(facts):,} facts. For {len(testable):,} of them, one paraphrase is left out of training, to "
        f"test what was learned. Refusals are taught on {len(given):,} unanswerable questions of yours and "
        f"{len(invented):,} made-up ones."
    )
    if withheld:
        note += f" Another {withheld:,} facts are NOT taught, to measure how often the model makes an answer up."
    return Splits(
        train + given + invented,
        held.get("validation", []) + _untaught(splits.validation, rewrites),
        held.get("calibration", []) + _untaught(splits.calibration, rewrites),
        tests,
        [*splits.notes, note],
    )


def _with_near_misses(
    splits: Splits, facts: Sequence[Question], near_misses: Texts, taken: set[str]
) -> tuple[Splits, list[Question]]:
    """And those that are left for training. All near misses of one row go to the same place."""
    validation, tests = list(splits.validation), {name: list(questions) for name, questions in splits.tests.items()}
    empty, trained = [questions for questions in (validation, *tests.values()) if not questions], list[Question]()
    for number, fact in enumerate(reversed(facts)):
        turn = number % max(HELD_ONE_IN, 2 * len(empty))
        for text in near_misses.get(fact.id, ()):
            key = question_id(text, None, (), ())
            if key not in taken:
                taken.add(key)
                (empty[turn] if turn < len(empty) else trained).append(Question(key, text, answerable=False))
    return replace(splits, validation=validation, tests=tests), trained


def untaught_name(test_set: str) -> str:
    return UNTAUGHT if test_set == "test" else f"{UNTAUGHT}_{test_set}"


def _distinct(question: Question, texts: Sequence[str]) -> list[str]:
    by_id = {_reworded(question, text).id: text for text in texts}
    return [text for key, text in by_id.items() if key != question.id]


def _reworded(question: Question, text: str) -> Question:
    key = question_id(text, question.passage, question.choices, question.history)
    return replace(question, id=key, question=text, paraphrases=())


def _untaught(questions: Sequence[Question], rewrites: Texts) -> list[Question]:
    """In their last wording too, so that only what was taught tells the two kinds apart."""
    worded = {}
    for question in questions:
        texts = question.question, *rewrites.get(question.id, ()), *question.paraphrases
        last = _reworded(question, texts[-1])
        worded[last.id] = last
    return [replace(question, answers=(), answerable=False) for question in worded.values()]
