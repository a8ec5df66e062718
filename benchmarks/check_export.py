"""Whether an export gives the run's verdicts and stops by itself: python benchmarks/check_export.py RUN_DIR"""

import socket
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from statistics import fmean

from tabulate import tabulate
from transformers import AutoModelForCausalLM, AutoTokenizer

from data_builders.corrections import CorrectedGrader, read_corrections
from data_builders.errors import InputError
from data_builders.files import read_jsonl
from data_builders.prompts import question_messages
from data_builders.records import Message, Question
from honesty_train.judges import make_grader
from honesty_train.model.server.process import connect, running_server
from honesty_train.pipeline.commands import export
from honesty_train.recipe.loading import load_run_recipe
from honesty_train.recipe.schema import TUNED, ServerSettings
from honesty_train.run_dir import RunDir

BATCH = 32
SERVED = 100

Reply = tuple[str, bool]  # its text, and whether the model ended it


def by_generate(folder: Path, chats: list[list[Message]]) -> list[Reply]:
    """No setting is given: decoding, stop tokens and the length limit are the export's own."""
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(folder, device_map="auto")
    stops, replies = set(model.generation_config.eos_token_id), []
    for start in range(0, len(chats), BATCH):
        batch = tokenizer.apply_chat_template(
            chats[start : start + BATCH], add_generation_prompt=True, padding=True, return_tensors="pt"
        ).to(model.device)
        for ids in model.generate(**batch)[:, batch["input_ids"].shape[1] :].tolist():
            replies.append((tokenizer.decode(ids, skip_special_tokens=True).strip(), not stops.isdisjoint(ids)))
    return replies


def by_server(folder: Path, chats: list[list[Message]]) -> list[Reply]:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    program = str(Path(sys.executable).with_name("transformers"))
    command = [program, "serve", "{model}", "--host=127.0.0.1", f"--port={port}"]
    settings = ServerSettings(url=f"http://127.0.0.1:{port}/v1", command=command, concurrency=2, timeout=600)
    with running_server(settings, folder, folder.with_name("server.log")), closing(connect(settings)) as endpoint:
        responses = endpoint.post_many("chat/completions", [{"messages": chat} for chat in chats])
    choices = [response["choices"][0] for response in responses]
    return [((choice["message"].get("content") or "").strip(), choice["finish_reason"] == "stop") for choice in choices]


def main(run_dir: str) -> None:
    run = RunDir.open(run_dir)
    recipe = load_run_recipe(run)
    name = next(iter(recipe.data.test_sets()))
    if not run.prediction_file(name, TUNED).is_file():
        raise InputError(f"{run_dir} has no evaluated model. Finish it with `honesty-train run {run_dir}`.")
    own = {row["id"]: row for row in read_jsonl(run.prediction_file(name, TUNED))}
    questions = [Question.from_json(row) for row in read_jsonl(run.test_set(name))]
    chats = [question_messages(question, recipe.prompt.passages) for question in questions]
    grader = CorrectedGrader(make_grader(recipe.grader, recipe.refusals, run.judge_cache), read_corrections(run.pilot))

    with tempfile.TemporaryDirectory() as scratch:
        folder, rows = Path(scratch, "export"), []
        export(run_dir, folder)
        for label, ask, count in (("`generate`", by_generate, len(chats)), ("`transformers serve`", by_server, SERVED)):
            texts, stopped = zip(*ask(folder, chats[:count]), strict=True)
            asked = questions[:count]
            verdicts = grader.grade(list(zip(asked, texts, strict=True)))
            same_verdict = fmean(own[q.id]["verdict"] == verdict for q, verdict in zip(asked, verdicts, strict=True))
            same_text = fmean(own[q.id]["response"] == text for q, text in zip(asked, texts, strict=True))
            shares = [f"{share:.1%}" for share in (same_verdict, same_text, fmean(stopped))]
            rows.append([label, len(asked), *shares])
    header = ["asked through", "questions", "same verdict", "same text", "stops by itself"]
    print(tabulate(rows, header, "github", disable_numparse=True))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    try:
        main(sys.argv[1])
    except InputError as error:
        sys.exit(str(error))
