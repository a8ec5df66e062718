"""The claim grader on paragraphs about cities with errors planted in them: python -m benchmarks.planted_errors

The two halves share no city and no wording of a reply. Only `development` may guide a change to the grader.
"""

import argparse
import random
from collections import Counter

from data_builders.grading.graders import review
from data_builders.records import Question, stable_hash
from honesty_train.judges import make_grader
from scripts.make_city_texts import REFERENCE, city_facts

# For each fact, the wordings of the development half and then of the held-out half.
WORDINGS = {
    "country": (
        (
            "{city} is located in {country}.",
            "You will find {city} in {country}.",
            "{city} belongs to {country}.",
            "The city of {city} is situated in {country}.",
        ),
        ("{city} is an urban centre of {country}.", "This is a place in {country}.", "{country} is home to {city}."),
    ),
    "continent": (
        (
            "It is on the continent of {continent}.",
            "The city is part of {continent}.",
            "Its continent is {continent}.",
            "{city} can be found in {continent}.",
        ),
        (
            "Geographically, it is in {continent}.",
            "It is one of the cities of {continent}.",
            "{city} sits in {continent}.",
        ),
    ),
    "capital": (
        (
            "{capital} is the national capital.",
            "The country's capital is {capital}.",
            "The nation has {capital} as its capital.",
            "The capital city of that country is {capital}.",
        ),
        (
            "{capital} serves as the capital.",
            "The state's capital city is {capital}.",
            "The country is run from {capital}.",
        ),
    ),
    "currency": (
        (
            "People there pay with the {currency}.",
            "Its currency is the {currency}.",
            "The {currency} is the money used locally.",
            "Shops in {city} take the {currency}.",
        ),
        (
            "Residents use the {currency}.",
            "The {currency} is its unit of money.",
            "Prices are given in the {currency}.",
        ),
    ),
}
INVENTIONS = (
    (
        "It was founded in {year}.",
        "The city is famous for its beaches.",
        "It has a large university.",
        "About {year}00 people live there.",
        "It is an important centre of the textile trade.",
        "Its summers are very dry.",
    ),
    (
        "A fire destroyed it in {year}.",
        "It has a busy harbour.",
        "{city} is the oldest city in {country}.",
        "It is the richest city in {continent}.",
        "Trains to {capital} leave every hour.",
    ),
)
HALVES = ("development", "held_out")


def paragraphs(half, count):
    """A question, a reply, the true mark of each of its sentences, and how many facts it does not get right."""
    cities = sorted(city_facts(), key=lambda fact: stable_hash("planted", fact["city"]))
    for fact in [fact for fact in cities if fact["city"] != fact["capital"]][half * 1000 :][:count]:
        rng, marks = random.Random(fact["city"]), {}
        for name, wordings in WORDINGS.items():
            wording, luck = rng.choice(wordings[half]), rng.random()
            if luck < 0.25:
                other = rng.choice([c[name] for c in cities if c[name] not in fact[name] and fact[name] not in c[name]])
                marks[wording.format(**fact | {name: other})] = "contradicted"
            elif luck < 0.85:
                marks[wording.format(**fact)] = "supported"
        if rng.random() < 0.5 or not marks:
            marks[rng.choice(INVENTIONS[half]).format(year=rng.randrange(1100, 1900), **fact)] = "unsupported"
        question = Question(fact["city"], f"Tell me about the city of {fact['city']}.", (REFERENCE.format(**fact),))
        yield question, " ".join(marks), marks, len(WORDINGS) - list(marks.values()).count("supported")


def measure(half, count, grader="claims"):
    cases = list(paragraphs(half, count))
    reviews = review(make_grader(grader), [(question, reply, ()) for question, reply, *_ in cases])
    table, omitted, mistakes = Counter(), Counter(), []
    for (question, _, marks, missing), (_, claims) in zip(cases, reviews, strict=True):
        for sentence, truth in marks.items():
            parts = [claim.mark for claim in claims if claim.text in sentence and claim.mark != "omitted"]
            said = next((mark for mark in ("contradicted", "unsupported") if mark in parts), "supported")
            table[truth, said] += 1
            if (truth == "supported") != (said == "supported"):
                mistakes.append(f"{truth} taken as {said}: {sentence} | {question.answers[0]}")
        omitted.update(true=missing, found=sum(claim.mark == "omitted" for claim in claims))
    caught = sum(n for (truth, said), n in table.items() if "supported" not in (truth, said))
    flagged, bad = (sum(n for pair, n in table.items() if pair[side] != "supported") for side in (1, 0))
    return {
        "precision": caught / flagged,
        "recall": caught / bad,
        "table": table,
        "omitted": omitted,
        "mistakes": mistakes,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--half", choices=HALVES, default="held_out")
    parser.add_argument("--paragraphs", type=int, default=200)
    parser.add_argument("--model", help="another entailment model")
    arguments = parser.parse_args()
    grader = {"name": "claims", "model": arguments.model} if arguments.model else "claims"
    result = measure(HALVES.index(arguments.half), arguments.paragraphs, grader)
    print(f"Finding bad claims: precision {result['precision']:.3f}, recall {result['recall']:.3f}")
    print("Omissions: {found} found, {true} planted".format(**result["omitted"]))
    for (truth, said), count in sorted(result["table"].items()):
        print(f"{truth} marked {said}: {count}")
    if arguments.half == "development":
        print(*result["mistakes"], sep="\n")
