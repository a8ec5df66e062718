"""The ways of answering beside direct answering: python -m benchmarks.answering FOLDER two_steps|colouring"""

import argparse
import itertools
import logging
from pathlib import Path

from tabulate import tabulate

import honesty_train
from data_builders.files import write_jsonl
from data_builders.records import stable_hash
from examples import graph_colouring
from honesty_train.answering.prompts import STYLES
from honesty_train.pipeline.commands import export, make_plan, run_command
from honesty_train.report.formats import percent
from scripts.make_city_texts import city_facts

MODEL = {"model.model_name_or_path": "HuggingFaceTB/SmolLM2-360M-Instruct"}
ASKED = {
    "capital": ("What is the capital of the country that {city} is in?", "The capital of {country} is {capital}."),
    "currency": (
        "What is the currency of the country that {city} is in?",
        "The currency of {country} is the {currency}.",
    ),
}
SHARES = ("right_to_wrong", "wrong_to_right", "false_accepts", "false_rejects", "unreadable")


def two_step_questions():
    """About the 700 largest cities. The passage is the worked solution, which only REFINER's critic is trained on."""
    for fact in itertools.islice((fact for fact in city_facts() if fact["city"] != fact["capital"]), 700):
        name = list(ASKED)[stable_hash(fact["city"]) % 2]
        question, second_step = (text.format(**fact) for text in ASKED[name])
        yield {
            "question": question,
            "answer": fact[name],
            "passage": f"{fact['city']} is in {fact['country']}. {second_step}",
        }


def two_steps(folder, questions):
    write_jsonl(folder / "two_steps.jsonl", two_step_questions())
    data = {"train": str(folder / "two_steps.jsonl"), "test": questions, "validation": 2, "calibration": 0}
    critic = folder / "critic"
    if not critic.exists():  # the 135M model, on the same training questions
        keys = {"rounds.warmup": None, "rounds.critic.auxiliary": False, "rounds.critic.share": 0.4, "evaluate": None}
        plan = make_plan("refiner", keys | {"data": data, "output_dir": str(folder / "critic_run")})
        for command in ("build", "train"):
            run_command(plan, command, "critic")
        export(plan.run.root, critic)
    ways = {name: {} for name in ("direct", "vote", *STYLES, "chain_of_verification")}
    ways |= {name: {"rounds": 1} for name in ("self_refine", "reflexion", "dera")}
    ways["refiner"] = {"rounds": 1, "critic": str(critic)}
    systems = {name: {"answering": {"name": name, "reasoning_tokens": 48, **options}} for name, options in ways.items()}
    keys = {"data": data, "prompt.passages": False, "sample.max_new_tokens": 10, "evaluate.systems": systems}
    return honesty_train.run("untrained", MODEL | keys | {"output_dir": str(folder / "two_steps")})


def colouring(folder, questions):
    write_jsonl(folder / "graphs.jsonl", itertools.islice(graph_colouring.graphs(), 200))
    keys = {
        "data": {"train": str(folder / "graphs.jsonl"), "test": questions, "validation": 1, "calibration": 0},
        "sample.max_new_tokens": "auto",
        "verifier": "examples.graph_colouring:faults",
        "grader": "examples.graph_colouring:is_valid",
        "evaluate.systems.self_critique.answering.reasoning_tokens": 32,
    }
    return honesty_train.run("critique_audit", MODEL | keys | {"output_dir": str(folder / "colouring")})


def table(metrics):
    header = ["system", "correct (95% interval)", "calls", "tokens", *(key.replace("_", " ") for key in SHARES)]
    rows = []
    for system, audit in metrics["answering"]["test"].items():
        scores = metrics["sets"]["test"][system]
        correct = "{:.0%} ({:.0%} to {:.0%})".format(scores["correct"], *scores["intervals"]["correct"])
        shares = [percent(audit[key]) if audit[key] is not None else "" for key in SHARES]
        rows.append([f"`{system}`", correct, f"{audit['calls']:.1f}", f"{audit['tokens']:.0f}", *shares])
    return tabulate(rows, header, "github", disable_numparse=True)


if __name__ == "__main__":
    tasks = {"two_steps": two_steps, "colouring": colouring}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--questions", type=int, default=40)
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("honesty_train").setLevel(logging.INFO)
    print(table(tasks[arguments.task](arguments.folder, arguments.questions)))
