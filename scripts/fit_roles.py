"""Fit the classifier that says what a clause of a reply does: python -m scripts.fit_roles

It reads scripts/clauses. Each role has a file of patterns, written and labelled by a model, in which `[a|b]` is a
choice, `@name` is a choice from words.txt, and `{braces}` mark words of the request. smollm2.jsonl has clauses of
SmolLM2's replies, model-labelled. The figures printed are cross-validated by pattern.
"""

import argparse
import random
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import classification_report
from sklearn.model_selection import GroupKFold, cross_val_predict

from data_builders.files import read_jsonl
from data_builders.grading.roles import RARE, WEIGHTS_FILE, Roles, features, scale, tokens

CLAUSES = Path(__file__).with_name("clauses")
DRAWS = 36  # of each pattern, and one more for each choice in it
INVERSE_PENALTY = 20
LEAST_WEIGHT = 0.6  # a feature with less to say is left out of the file
# Any clause may open with these, so they must say nothing of its role.
CONNECTIVES = ("However, ", "but ", "But ", "That said, ", "Well, ", "Also, ", "though ", "While ", "Actually, ")
CONCLUSIONS = ("so ", "Therefore, ", "Thus, ", "As a result, ")
REGRETS = (
    "I'm sorry, but ", "Sorry, ", "Unfortunately, ", "I apologize, but ", "I'm afraid ", "As @ai, ", "Honestly, ",
    "I'm sorry for [the|any] [confusion|inconvenience|misunderstanding], but as @ai, ", "Sadly, ", "To be honest, ",
    "I'm sorry, but as @ai, ", "Unfortunately ", "Apologies, ", "Hmm, ", "Regrettably, ", "I must admit ",
)  # fmt: skip
_VERB = re.compile(r"\b(?:is|are|was|were|can|will|should)(?= (?!not)\w)")
_CHOICE = re.compile(r"\[([^\[\]]*)\]")


class Example(NamedTuple):
    clause: str
    request: str
    role: str
    source: str  # the pattern, or the request that SmolLM2 replied to


def lines(name: str) -> list[str]:
    written = (CLAUSES / f"{name}.txt").read_text(encoding="utf-8").splitlines()
    return [line for line in written if line and not line.startswith("# ")]


def filled(pattern: str, words: dict[str, list[str]], rng: random.Random) -> str:
    text = _CHOICE.sub(lambda found: rng.choice(found[1].split("|")), pattern)
    for _ in range(3):  # a word may name another
        text = re.sub(r"(?<!\w)@([a-z]+)", lambda found: rng.choice(words[found[1]]), text)
    return " ".join(text.split())


def drawn(pattern: str, role: str, words: dict[str, list[str]], rng: random.Random) -> Example:
    """One wording of a pattern. Some get an opening, lose their end as cut replies do, or have no request."""
    text, opening = filled(pattern, words, rng), ""
    if text.isascii() and rng.random() < 0.12:
        opening = rng.choice(CONNECTIVES)
    elif text.isascii() and role in ("answers", "aside") and rng.random() < 0.1:
        opening = rng.choice(CONCLUSIONS)
    elif text.isascii() and role in ("refuses", "lacks", "doubts") and rng.random() < 0.3:
        opening = filled(rng.choice(REGRETS), words, rng) + " "
    if not opening and rng.random() < 0.9:
        text = text[0].upper() + text[1:]
    elif not re.match(r"I\b", text) and not any(map(text.startswith, words["name"])):
        text = text[0].lower() + text[1:]
    request = " ".join(re.findall(r"\{(.*?)\}", text)) if rng.random() < 0.8 else ""
    said = re.sub("[{}]", "", text).split()
    if len(said) > 8 and rng.random() < 0.1:
        said = said[: rng.randrange(7, len(said))]
    return Example(opening + " ".join(said), request, role, pattern)


def examples(words: dict[str, list[str]]) -> list[Example]:
    found = []
    for role in Roles._fields:
        for pattern in lines(role):
            rng = random.Random(pattern)
            found += [drawn(pattern, role, words, rng) for _ in range(DRAWS + pattern.count("|"))]
    for row in read_jsonl(CLAUSES / "smollm2.jsonl"):
        asked = [row["request"]] * 5 + [""]
        found += [Example(row["clause"], request, row["role"], row["request"]) for request in asked]
        if row["role"] == "answers" and (verb := _VERB.search(row["clause"])):  # a denial answers as well
            for opening in ("", rng.choice(CONCLUSIONS), rng.choice(CONNECTIVES)):
                denial = f"{opening}{verb.string[: verb.end()]} not{verb.string[verb.end() :]}"
                found.append(Example(denial, row["request"], "answers", row["request"]))
    return found


class EveryWord:
    def __contains__(self, word: object) -> bool:
        return True


def vocabulary(rows: list[Example]) -> set[str]:
    """The words of clauses that do not answer, and those of many that do. The others stand for unseen words."""
    sources = {(word, row.role, row.source) for row in rows for word in tokens(row.clause, "", EveryWord())}
    counts = Counter(word for word, _, _ in sources)
    return {word for word, role, _ in sources if role != "answers" or counts[word] >= 2}


def encoded(row: Example, known: set[str], rng: random.Random) -> dict[str, float]:
    """A few words are hidden, since a real reply has words that no pattern has."""
    said = tokens(row.clause, row.request, known)
    hides = len(said) > 5 or row.role == "answers"
    found = features(
        [RARE if hides and len(word) > 4 and word.islower() and rng.random() < 0.1 else word for word in said]
    )
    return dict.fromkeys(found, scale(len(found)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cross_validate", action="store_true")
    arguments = parser.parse_args()

    words = {name: choices.split("|") for name, choices in (line.split(" = ") for line in lines("words"))}
    rows, rng = examples(words), random.Random(0)
    known = vocabulary(rows) - {name.split()[0].lower() for name in words["name"] if name[0].isupper()}
    vectoriser = DictVectorizer()
    inputs = vectoriser.fit_transform(encoded(row, known, rng) for row in rows)
    names, roles = vectoriser.get_feature_names_out(), [Roles._fields.index(row.role) for row in rows]
    classifier = LogisticRegression(C=INVERSE_PENALTY, max_iter=500)
    if arguments.cross_validate:
        guessed = cross_val_predict(classifier, inputs, roles, groups=[row.source for row in rows], cv=GroupKFold())
        print(classification_report(roles, guessed, target_names=Roles._fields, digits=3))

    telling = (np.abs(classifier.fit(inputs, roles).coef_).max(0) >= LEAST_WEIGHT) | np.isin(names, list(known))
    classifier.fit(inputs[:, telling], roles)
    table = [("Intercept", classifier.intercept_), *zip(names[telling], classifier.coef_.T, strict=True)]
    written = ["\t".join([name, *(f"{round(weight, 1) + 0:g}" for weight in weights)]) for name, weights in table]
    WEIGHTS_FILE.write_text("\n".join(written) + "\n", encoding="utf-8")
    print(f"{len(rows):,} clauses, {len(table):,} features")


if __name__ == "__main__":
    main()
