"""A task with a sound verifier that needs no answers.

python -m examples.graph_colouring 200 > graphs.jsonl
honesty-train run critique_audit --data.train=graphs.jsonl --sample.max_new_tokens=auto \\
    --verifier=examples.graph_colouring:faults --grader=examples.graph_colouring:is_valid
"""

import itertools
import json
import random
import re
import sys

COLOURS = ("red", "green", "blue")
NODES = "ABCDE"
REQUEST = "Colour each letter red, green or blue, so that linked ones differ."


def faults(question, reply):
    """The verifier: every fault of a colouring, in words that the model can act on."""
    edges = re.findall(r"([A-Z])-([A-Z])", question.question)
    given = {
        node: colour.lower()
        for node, colour in re.findall(rf"\b([A-Z])\b[\s:=-]*(?:is )?((?i:{'|'.join(COLOURS)}))", reply)
    }
    missing = [f"{node} has no colour." for node in sorted({*itertools.chain(*edges)} - given.keys())]
    return missing + [
        f"{a} and {b} are linked and both {given[a]}." for a, b in edges if a in given and given[a] == given.get(b)
    ]


def is_valid(question, reply):
    """The grader: a graph has many right colourings."""
    return not faults(question, reply)


def graphs(seed=0):
    rng, seen = random.Random(seed), set()
    for _ in range(100_000):
        colours = {node: rng.choice(COLOURS) for node in NODES[: rng.choice((4, 5))]}
        edges = tuple(
            e for e in itertools.combinations(colours, 2) if colours[e[0]] != colours[e[1]] and rng.random() < 0.7
        )
        if {*itertools.chain(*edges)} == colours.keys() and edges not in seen:
            seen.add(edges)
            yield {
                "question": f"Links: {' '.join(map('-'.join, edges))}. {REQUEST}",
                "answer": ", ".join(f"{node} {colour}" for node, colour in colours.items()),
            }


if __name__ == "__main__":
    for row in itertools.islice(graphs(), int(sys.argv[1])):
        print(json.dumps(row))
