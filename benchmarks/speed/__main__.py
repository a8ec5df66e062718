"""Sampling and training against the stock tools: python -m benchmarks.speed --help"""

import argparse
import importlib.util
import multiprocessing
import platform
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
from tabulate import tabulate

from benchmarks.speed import earlier, llama_cpp, measuring, sampling, training
from benchmarks.speed.workload import DEVICE, SHAPES, Workload
from honesty_train import runtime
from honesty_train.model.loading import fast_dtype

COLUMNS = ("a second (range)", "ours is faster", "tokens each", "peak GiB", "of matrix rate", "GPU busy", "setting")


def cases(workload, repeats, scale, commit=None):
    """For each kind of work, each tool's measurement. On a CPU transformers' slower tools get fewer questions."""
    on_gpu = DEVICE == "cuda"
    tools = ["ours", *["ours_no_graph"] * on_gpu, "generate", "generate_batch"]
    if workload.shape and importlib.util.find_spec("vllm"):
        tools.append("vllm")
    if not workload.shape and llama_cpp.is_installed():
        tools.append("llama.cpp")

    def sample(kind, most, **fewer):
        def count(tool):
            return max(1, round(scale * (1024 if on_gpu else fewer.get(tool, most))))

        planned = {tool: partial(sampling.measure, workload, tool, kind, count(tool), repeats) for tool in tools}
        if commit:
            planned[commit] = partial(earlier.measure, commit, workload, kind, count("ours"), repeats)
        return planned

    def train(kind, batch, tools=("ours", "trl"), **options):
        size, steps = max(2, round(scale * batch)), 10 * repeats if on_gpu else repeats + 1
        return {tool: partial(training.measure, workload, tool, kind, size, steps, **options) for tool in tools}

    return {
        "sample_examples": sample("examples", 96, generate=4, generate_batch=12),
        "sample_bare": sample("bare", 32, generate=4, generate_batch=6),
        "sentences_64": sample("sentences_64", 32, generate=4, generate_batch=4),
        "sentences_256": sample("sentences_256", 24, generate=4, generate_batch=4),
        "sft": train("sft", 16, ("ours", "anchored", "trl")),
        "sft_neftune": train("sft", 16, noise=5),
        "dpo": train("dpo", 16),
        "sft_long": train("sft", 8 if on_gpu else 2, long=True),
        "dpo_long": train("dpo", 4 if on_gpu else 2, long=True),
        "grpo": train("grpo", 32),
    }


def alone(work):
    """In a process of its own, so that peak memory is its own."""
    context = multiprocessing.get_context("spawn" if DEVICE == "cuda" else "forkserver")  # a fork cannot use CUDA
    multiprocessing.set_forkserver_preload(["benchmarks.speed.sampling", "benchmarks.speed.training"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(work).result()


def hardware():
    if DEVICE == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    name = names[0].partition(": ")[2] if names else platform.processor()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"


def cells(result, ours, peak_rate):
    known = result.tokens is not None
    return [
        f"{result.rate:.3g} ({min(result.rates):.3g} to {max(result.rates):.3g})",
        "" if result is ours else f"{ours.rate / result.rate:.2f}×",
        f"{result.tokens:.0f}" if known else "",
        f"{result.memory / 2**30:.1f}" if known else "",
        f"{result.flops * result.rate / peak_rate:.0%}" if known else "",
        "" if result.busy is None else f"{result.busy:.0%}",
        result.setting,
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", help="only these rows of the table")
    parser.add_argument("--questions", default="geography", help="a question file, for the real 135M model")
    parser.add_argument("--shape", choices=SHAPES, help="random weights that replay a real run; needs no download")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the numbers of questions and batch sizes")
    parser.add_argument("--commit", help="also time our sampler as it was at this commit, on the real model")
    parser.add_argument("--without", nargs="+", default=[], metavar="TOOL", help="peers to leave out")
    arguments = parser.parse_args()
    if arguments.commit and arguments.shape:
        parser.error("--commit needs the real model, not --shape")
    runtime.use_huge_pages()  # for the processes that measure
    workload = Workload(arguments.questions, arguments.shape)
    planned = cases(workload, arguments.repeats, arguments.scale, arguments.commit)
    unknown = set(arguments.work) - set(planned)
    if unknown:
        parser.error(f"there is no work {unknown.pop()}; choose from {', '.join(planned)}")
    peak_rate = alone(measuring.matrix_rate)
    print(f"{hardware()}, {fast_dtype()}; matrix products at {peak_rate / 1e9:,.0f} GFLOP/s\n")
    rows = []
    for work in arguments.work or planned:
        ours = None
        for tool, measure in planned[work].items():
            if tool in arguments.without:
                continue
            result = alone(measure)
            ours = ours or result
            rows.append([work, tool, *cells(result, ours, peak_rate)])
            print(*rows[-1], sep=", ", file=sys.stderr)  # the whole table takes many minutes
    print(tabulate(rows, ("work", "tool", *COLUMNS), "github", disable_numparse=True))


if __name__ == "__main__":
    main()
