"""A way of answering of your own. Try it from the top of the repository:

honesty-train run quickstart --answering=examples.own_way:asked_twice
"""

from honesty_train import Turn


def asked_twice(turn: Turn, *, request: str = "Think again, and answer briefly.\n{question}"):
    """Keep an answer only if the model gives it again when it is asked in other words."""
    first = yield from turn.answer("{question}", draws=turn.draws)
    second = yield from turn.answer(request)
    return first if first.text.casefold() == second.text.casefold() else turn.refusal
