"""The subcommands and their flags. Any other `--key=value` is a recipe key."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

from data_builders.errors import InputError
from honesty_train.cli import asking, check, files, runs

STAGES = {
    "run": "run every stage that is not yet done; the same command again resumes",
    "sample": "sample the model for one round",
    "build": "grade, label and build one round's rows",
    "train": "train one round",
    "evaluate": "measure the models on held-out questions and write the report",
}
KEYS = "Any recipe key is a flag: --rounds.dpo.train.beta=0.2, --data.train FILE."


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _parser()
    own, keys = _split_off_keys(parser.commands.choices.get(argv[0]) if argv else None, argv)
    arguments = parser.parse_args(own)
    arguments.keys = keys
    return arguments


def _parser() -> Any:
    parser: Any = argparse.ArgumentParser(
        prog="honesty-train",
        description='Fine-tune a language model to answer what it knows and say "I don\'t know" to the rest.',
        epilog="Start with: honesty-train run quickstart",
    )
    parser.commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, handler: Callable[[Any], int | None], keys: str | None = None) -> Any:
        sub = parser.commands.add_parser(name, help=summary, description=summary, epilog=keys, allow_abbrev=False)
        sub.set_defaults(handler=handler)
        return sub

    def recipe_command(name: str, summary: str, handler: Callable[[Any], None]) -> Any:
        sub = command(name, summary, handler, KEYS)
        sub.add_argument("recipe", nargs="?", metavar="RECIPE", help="a file, a bundled name, or a run folder")
        sub.add_argument("--config", metavar="RECIPE", help="the same as RECIPE")
        return sub

    for name, summary in STAGES.items():
        sub = recipe_command(name, summary, runs.run_stages)
        sub.set_defaults(round=None, part=None)
        sub.add_argument("--dry_run", "--dry-run", action="store_true", help="check everything and print the plan")
        if name in ("sample", "build", "train"):
            sub.add_argument("--round", metavar="NAME", help="default: the first unfinished round")
        if name == "sample":
            sub.add_argument("--part", type=_part, metavar="I/N", help="only the I-th of N parts, counted from 0")
    sub = recipe_command("pilot", "sample a few questions into a spreadsheet, and estimate the run's time", runs.pilot)
    sub.add_argument("--questions", type=_count, default=200, metavar="N", help="default: 200")
    sub = recipe_command("submit", "hand what is left of the run to SLURM, as a chain of jobs", runs.submit)
    sub.add_argument("--site", metavar="FILE", help="the cluster's settings; any of its keys is a flag: --site.KEY")
    sub.add_argument("--dry_run", "--dry-run", action="store_true", help="print the scripts and submit nothing")

    def asking_command(name: str, summary: str, handler: Callable[[Any], None]) -> Any:
        sub = command(
            name, summary, handler, "--server.url URL asks a server. --answering NAME picks a way of answering."
        )
        sub.add_argument("run_dir", metavar="RUN_DIR", help="a finished run, or an export")
        sub.add_argument("--trust_remote_code", action="store_true", help="let an export run the code that it names")
        sub.add_argument("--faq", metavar="FILE", help="the sheet or the documents that an FAQ run answers from")
        sub.add_argument(
            "--like_calibration",
            action="store_true",
            help="the questions come from the same source as the run's calibration questions, so its guarantee holds",
        )
        return sub

    sub = asking_command("ask", "an answer or an abstention, with its confidence", asking.ask)
    sub.add_argument("question", nargs="?", metavar="QUESTION", help="default: one on each line of standard input")
    sub.add_argument("--json", action="store_true", help="print JSON Lines")
    sub.add_argument("--chat", action="store_true", help="the lines are the turns of one conversation")
    sub = asking_command("serve", "an OpenAI-compatible server, with the confidence and the threshold", asking.serve)
    sub.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1")
    sub.add_argument("--port", type=_port, default=8000, metavar="N", help="default: 8000; 0 takes a free one")
    sub.add_argument("--api_key_env", metavar="NAME", help="the environment variable with the key that clients need")
    sub.add_argument("--max_queue", type=_count, default=512, metavar="N", help="requests in hand; default: 512")
    sub.add_argument("--max_request_bytes", type=_count, default=1 << 18, metavar="N", help="default: 262144")
    sub.add_argument("--max_prompt_tokens", type=_count, default=1 << 15, metavar="N", help="default: 32768")
    sub.add_argument(
        "--allow_origin", action="append", default=[], metavar="URL", help="a site whose pages may call it; repeatable"
    )
    sub.add_argument("--facts_only", action="store_true", help="take every message for a question of fact")
    sub = command("export", "write a merged model that plain transformers loads, or a GGUF file", runs.export)
    sub.add_argument("run_dir", metavar="RUN_DIR")
    sub.add_argument("out", metavar="OUT")
    sub.add_argument("--format", choices=("safetensors", "gguf"), default="safetensors", help="default: safetensors")
    sub.add_argument("--quantize", metavar="TYPE", help="of a GGUF file, such as Q4_K_M; default: Q8_0")
    sub.add_argument("--push_to_hub", metavar="USER/NAME", help="also upload it; a new repository is private")
    sub = command(
        "benchmark",
        "public benchmarks such as SimpleQA and TruthfulQA, with their authors' metrics",
        runs.benchmark,
        "Each suite is a flag, with its file or with true for its Hub set: --simpleqa, --truthfulqa, --selfaware, "
        "--abstentionbench, --kuq, --honeset, --falseqa, --behonest, --aa_omniscience, --ifeval, --gsm8k, --bfcl. "
        "Also --max_questions N, --max_new_tokens N, --judge.model NAME and --judge.url URL.",
    )
    sub.add_argument("target", metavar="TARGET", help="a run folder, a model's folder or Hub id, or a server's address")
    sub = command("compare", "finished runs side by side", runs.compare)
    sub.add_argument("run_dirs", nargs="+", metavar="RUN_DIR")
    sub.add_argument("--html", default="comparison.html", metavar="FILE", help="the chart; default: comparison.html")
    sub = command(
        "check",
        "try this machine's devices with small models of its own, and print what works",
        check.check,
        "With a model, its `model` and `prompt` keys are flags: --model.load_in_4bit=true.",
    )
    sub.add_argument(
        "model", nargs="?", metavar="MODEL", help="a folder or Hub id: check its template and forward pass"
    )
    sub.add_argument("--model", dest="model_flag", metavar="MODEL", help="the same as MODEL")

    sub = command("recipes", "list the bundled recipes, or print one to start from", files.recipes)
    sub.add_argument("name", nargs="?", metavar="NAME")
    sub.add_argument("--papers", action="store_true", help="list those that follow published methods")
    sub = command(
        "questions", "print a file's questions as they are read", files.questions, "The `data` keys are flags."
    )
    sub.add_argument("file", metavar="FILE")
    sub = command("passages", "print the passages of a document or a folder", files.passages, "Flag: --encoding.")
    sub.add_argument("file", metavar="FILE")
    sub = command(
        "grade",
        "add a verdict to rows of question, answers and response",
        files.grade,
        "Flags: --grader, --refusals, --response COLUMN and the `data` keys.",
    )
    sub.add_argument("file", metavar="FILE")
    sub = command(
        "score", "metrics for any system's predictions", files.score, "Reading keys such as --encoding are flags."
    )
    sub.add_argument("file", metavar="FILE")
    sub.add_argument("--base", metavar="FILE", help="another system's predictions, to compare with")
    return parser


def _split_off_keys(command: Any, argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Before argparse, which would take the value of `--key value` for a positional argument."""
    if command is None or not command.epilog:
        return list(argv), {}
    own, keys, words = list[str](), dict[str, str](), iter(argv)
    for word in words:
        flag, has_value, value = word.partition("=")
        if word == "--":
            own += [word, *words]
        elif not flag.startswith("--") or flag in command._option_string_actions:
            own.append(word)
        else:
            value = value if has_value else next(words, "--")
            if not has_value and value.startswith("--"):
                raise InputError(f"{flag} needs a value, as in {flag}=true.")
            keys.pop(flag[2:], None)  # the last one given is applied last
            keys[flag[2:]] = value
    return own, keys


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError("expected a whole number above 0")
    return int(text)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError("expected a whole number from 0 to 65535")
    return int(text)


def _part(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise argparse.ArgumentTypeError("expected I/N with I below N, such as 0/4")
    return int(index), int(count)
