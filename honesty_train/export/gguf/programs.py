"""Running llama.cpp's converter and quantiser."""

import importlib.util
import logging
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from data_builders.errors import InputError
from honesty_train.model.server.process import CONVERTER, find_program, thread_limit

log = logging.getLogger(__name__)

UNQUANTISED = ("F16", "BF16")
# Those that need no importance matrix.
QUANTISED = (
    *("Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_0", "IQ4_NL", "IQ4_XS"),
    *("Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K"),
)
DEFAULT = "Q8_0"
SHOWN_LINES = 4  # of a failed program's output


def quantisation(given: str | None) -> str:
    kind, known = DEFAULT if given is None else given.upper(), (*QUANTISED, *UNQUANTISED)
    if kind not in known:
        raise InputError(f"--quantize cannot be `{given}`. Choose from: {', '.join(known)}.")
    return kind


def check_programs() -> None:
    """All that is missing is named at once."""
    missing = []
    if not all(map(importlib.util.find_spec, ("gguf", "sentencepiece"))):
        missing.append('--format=gguf needs the extra `gguf`. Install it with `pip install ".[gguf]"`.')
    for names in ([CONVERTER], ["llama-quantize", "llama-server"]):
        try:
            for name in names:
                find_program(name)
        except InputError as error:
            missing.append(str(error))
    if missing:
        raise InputError("\n".join(missing))


def convert(merged: Path, file: Path, kind: str, name: str, exact_layers: Sequence[int] = ()) -> None:
    """The 16-bit file is written beside `merged`. The MLPs of `exact_layers` keep 16 bits."""
    whole = file if kind in UNQUANTISED else merged.with_name("whole.gguf")
    log.info("Converting to GGUF.")
    outtype = kind.lower() if kind in UNQUANTISED else "auto"
    # The converter reads its output's path as a format string, so it gets a bare name.
    options = [f"--outtype={outtype}", f"--model-name={name}", f"--outfile=./{whole.name}"]
    _run(CONVERTER, [sys.executable, find_program(CONVERTER), merged.resolve(), *options], whole.parent)
    if kind in UNQUANTISED:
        return
    log.info("Quantising to %s.", kind)
    # The refusal point is one row of the output head, and is set again in the finished file.
    options = ["--output-tensor-type", "q8_0", str(whole.resolve()), str(file.resolve()), kind, str(thread_limit())]
    for layer in exact_layers:
        options = ["--tensor-type", rf"blk\.{layer}\.ffn_(gate|up|down)(_shexp)?\.weight=f16", *options]
    _run("llama-quantize", [find_program("llama-quantize"), *options], file.parent)
    whole.unlink()


def _run(name: str, words: list[str | Path], folder: Path) -> None:
    done = subprocess.run(
        words, cwd=folder, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False
    )
    if done.returncode:
        lines = done.stdout.decode(errors="replace").strip().splitlines()
        raise InputError(
            f"llama.cpp's `{name}` failed with status {done.returncode}. If it does not know this model or its "
            "tokenizer, a newer llama.cpp may. It ended:\n" + "\n".join(lines[-SHOWN_LINES:])
        )
