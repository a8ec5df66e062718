"""The sample stage fills a large GPU. A toy model takes the steps, on a simulated card with Qwen3-1.7B's needs."""

import itertools
from types import SimpleNamespace

import pytest
import tiny
import torch
import transformers
from simulated_gpus import SimulatedGpus

from data_builders.files import read_jsonl, write_jsonl
from data_builders.prompts import in_contexts, question_messages
from data_builders.records import Question
from honesty_train.model import batching, loading
from honesty_train.model.loading import placement
from honesty_train.model.tree import replay
from honesty_train.pipeline.commands import make_plan, run_plan

QWEN = transformers.Qwen3Config(
    hidden_size=2048,
    num_hidden_layers=28,
    num_attention_heads=16,
    num_key_value_heads=8,
    head_dim=128,
    vocab_size=151936,
)
PARAMETERS, CARD = 1.72e9, 80e9
FREE = CARD - 2 * PARAMETERS - 1e9  # CUDA itself takes some
NEEDS = batching.Footprint.of(QWEN, torch.bfloat16)


def write_toy(folder, count):
    """Its words are single tokens, so prompts are as long as a real tokenizer's. Its replies seldom end."""
    names = itertools.product(tiny.NAMES[:160], repeat=2)
    texts = [f"In which country is the town of {first} {second}?" for first, second in itertools.islice(names, count)]
    write_jsonl(folder / "questions.jsonl", ({"question": text, "answer": "Peru"} for text in texts))
    write_jsonl(folder / "test.jsonl", [{"question": "Where is Lima?", "answer": "Peru"}])
    varied = in_contexts([Question(text, text) for text in texts[::7]], 1, seed=0)
    corpus = [turn["content"] for question in varied for turn in question_messages(question)]
    corpus += ["user", "assistant", "system", "Answer in a few words.", "Answer: Peru"] * 99
    tokenizer = tiny.make_tokenizer().train_new_from_iterator(corpus, vocab_size=1280, show_progress=False)
    return tiny.save(tiny.make_model("llama", tokenizer, num_hidden_layers=1), tokenizer, folder / "toy")


def on_a_card(patch, scale):
    """Returns lists that get each decode step's number of branches, and the bytes that the real model would hold."""
    steps, held, decode_step, load = [], [], replay.decode_step, placement.load_merged

    def counted(model, cache, branches):
        steps.append(branches.count)
        held.append(cache.shape.slots * NEEDS.cache + branches.count * (NEEDS.activations + NEEDS.logits))
        return decode_step(model, cache, branches)

    patch.setattr(replay, "decode_step", counted)
    patch.setattr(torch.cuda, "is_available", lambda: True)
    patch.setattr(torch.cuda, "mem_get_info", lambda _: (int(FREE * scale), int(CARD * scale)))
    patch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=CARD))
    patch.setattr(batching, "GPU_RESERVE", int(batching.GPU_RESERVE * scale))
    patch.setattr(batching.Footprint, "of", lambda *_: NEEDS)
    patch.setattr(loading, "parameter_count", lambda _: PARAMETERS / scale)
    patch.setattr(placement, "load_merged", lambda settings, folder, **_: load(settings, folder).to("cuda:0"))
    return steps, held


@pytest.mark.parametrize("scale", [1 / 16, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("recipe", ["assistant", "default"])
def test_20000_questions_take_a_fifth_of_the_steps_of_one_shard_at_a_time(
    recipe, scale, tmp_path, monkeypatch, no_more_room
):
    """`scale` shrinks the card, the shards and the number of questions alike."""
    count = int(20_000 * scale)
    keys = {
        "output_dir": str(tmp_path / "run"),
        "model": {"model_name_or_path": str(write_toy(tmp_path, count + 600)), "dtype": "float32"},
        "data": {"train": str(tmp_path / "questions.jsonl"), "test": str(tmp_path / "test.jsonl"), "max_train": count},
        "sample.shard_size": int(256 * scale),
        "train.max_steps": 1,
        "anchor": {"written": 0, "tokens": 1},
    }
    if recipe == "assistant":  # its own round takes a few hundred
        keys["data"]["background"] = None
        keys["rounds"] = {"sft": {"builder": {"cases": 0}, "share": 1, "max_questions": None}}
    plan = make_plan(recipe, keys)
    (last,) = (index for index, stage in enumerate(plan.stages) if stage.name == "sft.sample")
    run_plan(plan, plan.stages[:last])
    plan.context.free_memory()
    steps, held = on_a_card(monkeypatch, scale)
    with SimulatedGpus():
        run_plan(plan, [plan.stages[last]])

    shards = [list(read_jsonl(path)) for path in sorted(plan.run.round("sft").samples.glob("*.jsonl"))]
    longest = [
        max(reply["tokens"] for row in rows for reply in (row["greedy"], *row.get("replies", ()))) for rows in shards
    ]
    one_at_a_time = sum(longest) - len(shards)  # a reply's first token comes from the prefill
    print(f"{len(steps)} steps, not {one_at_a_time}; {max(steps)} branches and {max(held) / 1e9:.1f} GB at most")
    assert sum(map(len, shards)) == count and len(steps) <= one_at_a_time / 5
    assert 0.6 * FREE * scale < max(held) < 0.9 * FREE * scale
