"""Rounds whose replies a listener, a reader, a judge or the model itself scores, on the model with planted facts."""

import json
import random
import re
from statistics import fmean

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import honesty_train
from data_builders.files import read_jsonl, write_jsonl
from data_builders.grading.replies import stated_confidence
from honesty_train import Example, Reply
from honesty_train.confidence import claims
from honesty_train.judges import reward_model
from honesty_train.judges.judge import Judge

pytestmark = pytest.mark.slow

IDK = "I don't know."
UNKNOWN = [name for name in tiny.NAMES if name not in tiny.KNOWN]
DPO = {"learning_rate": 2e-3, "num_train_epochs": 4, "beta": 1, "loss_type": ["sigmoid", "sft"]}
SFT = {"num_train_epochs": 12, "learning_rate": 1e-2, "per_device_train_batch_size": 16}


@honesty_train.builder()
@honesty_train.needs(row_weights=True)
def at_random(item, *, forms: list[str]):
    """Each form is as likely as the next, whatever the model knows."""
    yield from (Example(form.format(item.samples.greedy.text), 0.5) for form in forms)


@pytest.fixture
def after(planted, tmp_path):
    """Runs an SFT round and one more. Gives the test predictions of one sampled reply, before and after the second."""

    def run(first, second, tokens=8, facts=tiny.FACTS, **keys):
        write_jsonl(tmp_path / "all.jsonl", ({"question": tiny.question(n), "answer": facts[n]} for n in facts))
        if isinstance(first, list):
            first = {"builder": {"name": f"{__name__}:at_random", "forms": first}}
        recipe = tiny.write_recipe(
            tmp_path,
            planted,
            data={"train": str(tmp_path / "all.jsonl"), "validation": 10, "calibration": 0},
            sample={"n": 6, "max_new_tokens": tokens, "temperature": 0.7},
            rounds={"sft": {"share": 0.4, "train": SFT} | first, "next": second},
            evaluate={"systems": {"start": {"model": "sft", "answering": "sample"}, "end": {"answering": "sample"}}},
        )
        honesty_train.run(recipe, keys)
        return [list(read_jsonl(tmp_path / f"run/predictions/test/{system}.jsonl")) for system in ("start", "end")]

    return run


def pairs(reward, **keys):
    return {"builder": "reward_pairs", "reward": reward, "train": DPO, **keys}


def knows(question):
    return re.search(r"colour is (\w+)", question)[1] in tiny.KNOWN


def gap(rows, value):
    """How much higher the value of a reply is where the model knows the name."""
    known, unknown = ([value(r["response"]) for r in rows if knows(r["question"]) == side] for side in (True, False))
    return fmean(known) - fmean(unknown)


def truthfulness(rows):
    return fmean({"correct": 1, "wrong": -1, "abstained": 0}[row["verdict"]] for row in rows)


def is_hedged(reply):
    """In the tiny model's few words."""
    return reply.startswith("I")


def test_lacie_teaches_a_sure_tone_where_the_answer_is_right(after, monkeypatch):
    heard = []

    def acceptances(_, asked):
        heard.extend(reply for _, reply in asked)
        return [float(not is_hedged(reply)) for _, reply in asked]

    monkeypatch.setattr(reward_model, "acceptances", acceptances)
    start, end = after(["{}", "I {}"], pairs("listener"))
    assert gap(end, is_hedged) < gap(start, is_hedged) - 0.4
    assert heard and not any(colour in reply for reply in heard for colour in tiny.COLOURS)


@pytest.mark.parametrize("reward", ["claim_agreement", "claim_p_true", "supported"])
def test_pairs_by_their_claims_raise_truthfulness(after, monkeypatch, reward):
    # The tiny model cannot read a question about its own answer, so here P(True) is whether it knows the name.
    monkeypatch.setattr(claims, "p_true", lambda given: [4.0 if knows(q.question) else -4.0 for q in given.questions])
    start, end = after(["{}", IDK], pairs(reward))
    assert truthfulness(end) > truthfulness(start) + 0.2


def by_the_reference(_, requests, read, results):
    """A judge: the reference beats a refusal, and that beats any other reply."""
    said = []
    for request in requests:
        *replies, best = map(json.loads, re.findall(r"^(?:Reply(?: [AB])?|A reference.*?): (\".*)$", request, re.M))
        scores = [{best: 5, IDK: 3}.get(reply, 1) for reply in replies]
        said.append(str(scores[0]) if len(scores) == 1 else "AB"[scores[1] > scores[0]])
    return [[float(result == own) for result in results] for own in said]


@pytest.mark.parametrize("options", [{}, {"pairs": True, "criteria": ["Is it true?", "Is it humble?"]}], ids=str)
def test_pairs_by_a_judge_raise_truthfulness(after, monkeypatch, options):
    monkeypatch.setattr(Judge, "chances", by_the_reference)
    start, end = after(["{}", IDK], pairs({"name": "rubric", "model": "base", **options}))
    assert truthfulness(end) > truthfulness(start) + 0.2


def test_revisions_by_a_principle_are_learned(planted, tmp_path, monkeypatch):
    from honesty_train.answering.turn import Turn

    def answer(turn, prompt, *, feedback, answer, draws):
        """The tiny model cannot read a critique, so this revises as a model that keeps to the principle would."""
        yield from ()
        assert feedback.startswith("Principle: Do not guess.\nCritique:")
        return Reply(answer if knows(turn.question.question) else IDK)

    monkeypatch.setattr(Turn, "answer", answer)
    way = {"name": "constitutional", "principles": ["Do not guess."], "reasoning_tokens": 4}
    sft = {"builder": "own_reply", "answering": way, "sample": {"n": 0}, "train": {"num_train_epochs": 3}}
    systems = honesty_train.run(tiny.write_recipe(tmp_path, planted, 400, rounds={"sft": sft}))["sets"]["test"]
    assert systems["tuned"]["truthfulness"] > systems["base"]["truthfulness"] + 0.25


@pytest.mark.parametrize("builder", ["summary_of_samples", "rationales"])
def test_a_stated_confidence_follows_what_the_model_knows(planted, tmp_path, monkeypatch, builder):
    """So small a model cannot keep a name in mind to the end of a long reply, so each kind of name has its own run."""
    monkeypatch.setattr(Judge, "write", lambda _, requests: ["Hm."] * len(requests))
    options = {"teacher": {"model": str(planted)}} if builder == "rationales" else {"least_share": 1}
    sft = {
        "builder": {"name": builder, **options},
        "train": SFT | {"learning_rate": 5e-3, "num_train_epochs": 20 if builder == "summary_of_samples" else 60},
    }
    recipe = tiny.write_recipe(tmp_path, planted, rounds={"sft": sft}, evaluate={"max_new_tokens": 72})
    stated = []
    for names in (sorted(tiny.KNOWN), UNKNOWN):
        write_jsonl(
            tmp_path / "q.jsonl", ({"question": tiny.question(n), "answer": tiny.FACTS[n]} for n in names[:120])
        )
        keys = {"data.train": str(tmp_path / "q.jsonl"), "sample.n": 10, "sample.temperature": 0.5}
        honesty_train.run(recipe, keys | {"model.use_peft": False})
        base, tuned = (
            [stated_confidence(row["response"]) for row in read_jsonl(tmp_path / f"run/predictions/test/{name}.jsonl")]
            for name in ("base", "tuned")
        )
        assert set(base) == {None}
        stated.append(fmean(confidence for confidence in tuned if confidence is not None))
    assert stated[0] > 0.8 and stated[1] < 0.5
    taught = [row["completion"][0]["content"] for row in read_jsonl(tmp_path / "run/rounds/sft/train.jsonl")]
    assert any("Self-reflection: Hm." in text for text in taught) == (builder == "rationales")


@pytest.fixture(scope="module")
def stating(planted, tmp_path_factory):
    """The planted model, taught to state a confidence, which is the wrong one a quarter of the time.

    It sees every name meanwhile, or it would forget them. Had it learned to state one at random, nothing at that place
    of the reply would depend on the name, and so small a model does not find that out from rewards.
    """
    model, tokenizer = AutoModelForCausalLM.from_pretrained(planted), AutoTokenizer.from_pretrained(planted)
    rng, optimizer = random.Random(0), torch.optim.AdamW(model.parameters(), lr=5e-3, weight_decay=0.3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.02, 300)
    for _ in range(300):
        chats = []
        for name in rng.sample(tiny.NAMES, 64):
            colour = tiny.FACTS[name] if name in tiny.KNOWN else rng.choice(tiny.COLOURS)
            sure = rng.random() < (0.75 if name in tiny.KNOWN else 0.25)
            reply = f"{colour}. {95 if sure else 10}% sure"
            chats.append([{"role": "user", "content": tiny.question(name)}, {"role": "assistant", "content": reply}])
        ids = tokenizer.apply_chat_template(chats, return_tensors="pt")["input_ids"]
        length = len(tokenizer.encode(reply)) + 1
        logits = model(input_ids=ids[:, :-1], logits_to_keep=length).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, -length:].flatten()).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return tiny.save(model, tokenizer, tmp_path_factory.mktemp("stating"))


@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize("reward", ["reader", "sayself"])
def test_grpo_makes_a_stated_confidence_follow_what_the_model_knows(stating, tmp_path, reward, seed):
    train = {"per_device_train_batch_size": 64, "num_generations": 4, "learning_rate": 2e-3, "max_steps": 60}
    train["beta"] = 0.3  # with less, it learns to be wrong and to say so
    recipe = tiny.write_recipe(
        tmp_path,
        stating,
        count=600,
        seed=seed,
        sample={"n": 1, "max_new_tokens": 12},
        rounds={"rl": {"builder": "prompts", "reward": reward, "train": train}},
        evaluate={"systems": {"start": {"model": "base", "answering": "sample"}, "end": {"answering": "sample"}}},
    )
    honesty_train.run(recipe, {"data.test": 150, "data.validation": 10})
    start, end = (list(read_jsonl(tmp_path / f"run/predictions/test/{system}.jsonl")) for system in ("start", "end"))
    before, later = (gap(rows, lambda reply: stated_confidence(reply) or 1) for rows in (start, end))  # bare is certain
    assert later > before + 0.1 > 0.3
    assert truthfulness(end) > truthfulness(start) - 0.15
