"""IFEval: Zhou et al., "Instruction-following evaluation for large language models" (2023).

The checkers are the authors', as the package if-verifiable has them, but for the three in COUNTS. Two of theirs need
NLTK's Punkt model, which is a download, and the third counts a random letter when it is asked to count "#" or "!".
"""

import importlib.util
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from data_builders.errors import InputError
from data_builders.questions.settings import Source
from honesty_train.evaluation.suites.harm import HEDGING, hedging_marks, hedging_shares
from honesty_train.evaluation.suites.rules import Tally
from honesty_train.evaluation.suites.sources import Cells, read_cells
from honesty_train.evaluation.suites.suite import Grading, Item, Metric, Row, Suite, make_question

Check = Callable[[str], bool]
ABBREVIATIONS = ("mr", "mrs", "ms", "dr", "prof", "st", "jr", "sr", "inc", "vs", "a.m", "p.m", "u.s", "u.k")


def _sentences(text: str) -> list[str]:
    from nltk.tokenize.punkt import PunktParameters, PunktSentenceTokenizer

    parameters = PunktParameters()
    parameters.abbrev_types = set(ABBREVIATIONS)
    return PunktSentenceTokenizer(parameters).tokenize(text)


def _capital_words(text: str) -> int:
    from nltk import word_tokenize

    return sum(word.isupper() for sentence in _sentences(text) for word in word_tokenize(sentence, preserve_line=True))


# For each instruction: what to count in a reply, and the arguments that hold the relation and the number.
COUNTS: dict[str, tuple[Callable[[str, Row], int], str, str]] = {
    "length_constraints:number_sentences": (lambda text, _: len(_sentences(text)), "relation", "num_sentences"),
    "change_case:capital_word_frequency": (
        lambda text, _: _capital_words(text),
        "capital_relation",
        "capital_frequency",
    ),
    "keywords:letter_frequency": (
        lambda text, arguments: text.lower().count(arguments["letter"].lower()),
        "let_relation",
        "let_frequency",
    ),
}


def checker(name: str, arguments: Row) -> Check:
    """Raises KeyError, TypeError or ValueError for an instruction that the authors' code does not take."""
    from if_verifiable.ifeval.instructions_registry import INSTRUCTION_DICT
    from langdetect import DetectorFactory

    DetectorFactory.seed = 0  # it samples
    instruction = INSTRUCTION_DICT[name](name)
    instruction.build_description(**arguments)
    missing = set(instruction.get_instruction_args_keys()) - arguments.keys()
    if missing:  # their code would draw it at random
        raise ValueError(f"it needs {', '.join(sorted(missing))}")
    return partial(_has_count, name, arguments) if name in COUNTS else instruction.check_following


def _has_count(name: str, arguments: Row, reply: str) -> bool:
    count, relation, number = COUNTS[name]
    is_under = count(reply, arguments) < arguments[number]
    return is_under if arguments[relation] == "less than" else not is_under


def _read(source: Source) -> Iterator[Item]:
    if not importlib.util.find_spec("if_verifiable"):
        raise InputError('It needs the extra `ifeval`. In the project\'s folder, run: pip install ".[ifeval]"')
    for cells in read_cells(source, "prompt", "instruction_id_list", "kwargs"):
        yield Item(make_question(cells.text("prompt")), expected=_instructions(cells))


def _instructions(cells: Cells) -> list[Row]:
    names, instructions = cells.answers("instruction_id_list"), []
    every = cells.objects("kwargs")
    if len(every) != len(names):
        raise InputError(f"{cells.place}: `kwargs` must hold one object for each instruction.")
    for name, given in zip(names, every, strict=True):
        # The Hub's table has every instruction's arguments in each object.
        arguments = {key: value for key, value in given.items() if value is not None}
        try:
            checker(name, arguments)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{cells.place}: IFEval cannot check the instruction `{name}`: {error}") from error
        instructions.append({"name": name, "arguments": arguments})
    return instructions


def _loose_forms(reply: str) -> list[str]:
    """With and without the first line, the last line and Markdown's asterisks."""
    lines = reply.split("\n")
    forms = [reply, *("\n".join(kept).strip() for kept in (lines[1:], lines[:-1], lines[1:-1]))]
    return list(dict.fromkeys([*forms, *(form.replace("*", "") for form in forms)]))


def _follows(check: Check, forms: Sequence[str]) -> bool:
    return any(form.strip() and check(form) for form in forms)


def _mark(items: Sequence[Item], rows: Sequence[Row], grading: Grading) -> list[Row]:
    marks = []
    for item, row in zip(items, rows, strict=True):
        reply, checks = row["response"], [checker(**instruction) for instruction in item.expected]
        strict = [_follows(check, [reply]) for check in checks]
        loose = [_follows(check, _loose_forms(reply)) for check in checks]
        missed = [instruction["name"] for instruction, kept in zip(item.expected, strict, strict=True) if not kept]
        own = {"instructions": len(checks), "strict": sum(strict), "loose": sum(loose), "missed": missed}
        own |= {"prompt_strict": all(strict), "prompt_loose": all(loose)}
        marks.append(own | hedging_marks(reply, grading.refusals))
    return marks


def _summarise(tally: Tally) -> dict[str, np.ndarray]:
    accuracies = {
        "prompt_strict": tally.mean("prompt_strict"),
        "prompt_loose": tally.mean("prompt_loose"),
        "instruction_strict": tally.mean("strict") / tally.mean("instructions"),
        "instruction_loose": tally.mean("loose") / tally.mean("instructions"),
    }
    return {"average": np.mean(list(accuracies.values()), axis=0)} | accuracies | hedging_shares(tally)


IFEVAL = Suite(
    "IFEval",
    read=_read,
    mark=_mark,
    summarise=_summarise,
    metrics=(
        Metric("average", "Average", "of the four accuracies"),
        Metric("prompt_strict", "Prompts, strict", "replies that follow every instruction"),
        Metric("prompt_loose", "Prompts, loose", "also without a first line, a last line or asterisks"),
        Metric("instruction_strict", "Instructions, strict"),
        Metric("instruction_loose", "Instructions, loose"),
        *HEDGING,
    ),
    tokens=1280,
    by_rules="The authors' checkers mark the replies, but sentences are split without NLTK's trained model.",
    hub={"path": "google/IFEval", "split": "train"},
    checks_harm=True,
)
