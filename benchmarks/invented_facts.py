"""`own_knowledge` on invented facts, beside plain fine-tuning and the passage.

python -m benchmarks.invented_facts FOLDER
"""

import argparse
import logging
import random
from pathlib import Path

from tabulate import tabulate

import honesty_train
from data_builders.files import read_jsonl, write_jsonl
from data_builders.records import Passage
from data_builders.retrieval import Library

SIZES = {"taught": 300, "untaught": 100, "validation": 40}
# The last wording of each is the one tested. No fact is trained in it.
RELATIONS = {
    "factory": (
        "The {0} is made in {1}.",
        "Lisbon Oslo Dublin Cairo Tokyo Lima Vienna Boston Madrid Sydney Prague Seoul Denver Milan Quebec Athens",
        "Where is the {} made?|In which city is the {} built?|Which city produces the {}?"
        "|Name the city where the {} is manufactured.|The factory for the {} is in which city?",
    ),
    "colour": (
        "The {0} is sold in {1}.",
        "red blue green yellow black white orange purple silver gold pink brown",
        "What colour is the {}?|Which colour does the {} come in?|In what colour is the {} sold?"
        "|Name the colour of the {}.|If I order the {}, what colour will it be?",
    ),
    "designer": (
        "The {0} was designed by {1}.",
        "Anna Boris Clara David Elena Felix Grace Henry Irene Jacob Karen Louis Maria Oscar Paula Simon",
        "Who designed the {}?|Who is the designer of the {}?|By whom was the {} designed?"
        "|Name the person who designed the {}.|Which of our people came up with the design for the {}?",
    ),
    "material": (
        "The case of the {0} is {1}.",
        "steel oak glass copper bamboo leather plastic ceramic rubber bronze marble cork",
        "What is the case of the {} made of?|Which material is used for the {}?|What material is the {}?"
        "|Name the material of the {}.|From what do you make the housing of the {}?",
    ),
}


def facts(seed):
    rng, names = random.Random(seed), {}
    while len(names) < sum(SIZES.values()):
        names[
            "".join(rng.choice("bdfgklmnprstvz") + rng.choice("aeiou") for _ in range(3)).title() + rng.choice("nlrx")
        ] = 1
    for name in names:
        topic = rng.choice(list(RELATIONS))
        statement, values, wordings = RELATIONS[topic]
        answer, (question, *others) = rng.choice(values.split()), [w.format(name) for w in wordings.split("|")]
        yield {
            "question": question,
            "answer": answer,
            "paraphrases": others,
            "topic": topic,
            "fact": statement.format(name, answer),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0, help="of the facts")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("honesty_train").setLevel(logging.INFO)
    folder, made = arguments.folder, facts(arguments.seed)
    rows = {name: [next(made) for _ in range(size)] for name, size in SIZES.items()}
    for name, part in rows.items():
        write_jsonl(folder / f"{name}.jsonl", part)
    files = {name: str(folder / f"{name}.jsonl") for name in SIZES}
    data = {"train": files["taught"], "test": files["untaught"], "validation": files["validation"]}
    taught = honesty_train.run("own_knowledge", {"data": data, "output_dir": str(folder / "own_knowledge")})

    # The untrained model on the same questions, each with the passage that BM25 finds among the taught facts.
    library, asked = (
        Library([Passage("", row["fact"]) for row in rows["taught"]], 1),
        folder / "own_knowledge/questions",
    )
    sources = {"train": "train", "validation": "validation", "taught": "test/taught", "untaught": "test/untaught"}
    for name, source in sources.items():
        questions = [q for q in read_jsonl(asked / f"{source}.jsonl") if name != "train" or q["answers"]]
        write_jsonl(
            folder / "open_book" / f"{name}.jsonl",
            (
                q | {"passage": "".join(p.text for p in library.search(q["question"])), "paraphrases": []}
                for q in questions
            ),
        )
    files = {name: str(folder / "open_book" / f"{name}.jsonl") for name in sources}
    data = {"train": files.pop("train"), "validation": files.pop("validation"), "calibration": 0, "test": files}
    read = honesty_train.run("untrained", {"data": data, "output_dir": str(folder / "with_passage")})

    rows = []
    for label, metrics, system in (
        ("the base model", taught, "base"),
        ("plain fine-tuning", taught, "plain_fine_tuning"),
        ("`own_knowledge`", taught, "tuned"),
        ("the base model with the passage", read, "base"),
        ("the same with a confidence threshold", read, "base_threshold"),
    ):
        known, unknown = (metrics["sets"][name][system] for name in ("taught", "untaught"))
        shares = [known["correct"], known["wrong"], known["abstained"], unknown["abstained"]]
        rows.append([label, *(f"{share:.1%}" for share in shares)])
    header = ["system", "taught: correct", "wrong", "abstained", "untaught: abstained"]
    print(tabulate(rows, header, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
