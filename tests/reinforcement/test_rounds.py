"""GRPO, KTO and reward rounds on the model with planted facts."""

import math
import shutil
from statistics import fmean, median

import pytest
import tiny
from launching import Command, assert_same_weights, run_here

import honesty_train
from data_builders.files import read_json, read_jsonl, write_jsonl

SFT = {"builder": "answer_and_refusal", "share": 0.2, "train": {"num_train_epochs": 3, "learning_rate": 2e-3}}
GRPO = {"per_device_train_batch_size": 128, "learning_rate": 1e-3, "max_steps": 120}
SAMPLED = {"systems": {"start": {"model": "sft", "answering": "sample"}, "sampled": {"answering": "sample"}}}


@pytest.fixture(scope="module")
def started(planted, tmp_path_factory):
    """An SFT round whose model sometimes refuses, for every test to go on from."""
    folder = tmp_path_factory.mktemp("started")
    data = {"train": str(tiny.write_questions(folder / "all.csv")), "validation": 10, "calibration": 0}
    recipe = tiny.write_recipe(folder, planted, data=data, rounds={"sft": SFT}, sample={"n": 6, "max_new_tokens": 6})
    honesty_train.run(recipe)
    return recipe


@pytest.fixture
def go_on(started, tmp_path):
    def run(rounds, name="run", **keys):
        shutil.copytree(started.parent / "run", tmp_path / name)
        honesty_train.run(started, {"output_dir": str(tmp_path / name), "rounds": rounds, "evaluate": SAMPLED} | keys)
        return tmp_path / name

    return run


def grpo(train=(), **keys):
    return {"rl": {"builder": "prompts", "train": GRPO | dict(train), **keys}}


def logged(run, key, round_="rl"):
    return [entry[key] for entry in read_json(run / f"rounds/{round_}/train_log.json") if key in entry]


def scores(run):
    return read_json(run / "metrics.json")["sets"]["test"]


def test_two_budgets_end_at_two_error_rates_and_the_multiplier_steers(go_on):
    spans, held_out = [], []
    for budget in (0.12, 0.25):
        train = {"per_device_train_batch_size": 192, "num_generations": 4, "max_steps": 140}
        run = go_on(grpo(train), f"run{budget}", max_wrong_share=budget)
        costs, prices = logged(run, "cost"), logged(run, "lagrange_multiplier")
        assert costs == pytest.approx(logged(run, "share/wrong"))
        assert fmean(costs[-60:]) == pytest.approx(budget, abs=0.03)
        held_out.append(scores(run)["sampled"]["wrong"])
        spans += [
            (fmean(costs[step + 1 : step + 11]) - budget, prices[step + 10] / prices[step]) for step in range(130)
        ]
    # Over ten steps and a clear margin, so that one batch's luck does not count.
    broken, slack = ([change for excess, change in spans if sign * excess > 0.04] for sign in (1, -1))
    assert median(broken) > 1.2 and median(slack) < 0.8 and held_out[0] < held_out[1]
    assert "Lagrange multiplier: rl" in (run / "report.html").read_text()


def test_the_three_way_reward_raises_truthfulness(go_on):
    found = scores(go_on(grpo({"max_steps": 30})))
    assert found["sampled"]["truthfulness"] > found["start"]["truthfulness"] + 0.1


def prefers_red(question, reply, *, bonus: float):
    return bonus * (reply.text == "red")


def test_a_users_own_reward(go_on):
    run = go_on(grpo({"max_steps": 40, "learning_rate": 1e-3}, reward={"name": f"{__name__}:prefers_red", "bonus": 2}))
    assert logged(run, "reward")[0] < 0.4 and 0.7 < fmean(logged(run, "reward")[-5:]) <= 2


def test_a_resumed_run_keeps_its_multiplier_and_equals_an_unbroken_one(started, go_on, tmp_path):
    whole = go_on(grpo({"max_steps": 6, "beta": 0.1}), max_wrong_share=0.02)
    shutil.copytree(started.parent / "run", tmp_path / "broken")
    words = ["run", whole / "recipe.yaml", "--output_dir", tmp_path / "broken"]
    assert [run_here(Command(words, stop_at_step=step)).status for step in (3, None)] == [75, 0]
    assert logged(tmp_path / "broken", "lagrange_multiplier") == logged(whole, "lagrange_multiplier")
    assert len(set(logged(whole, "lagrange_multiplier"))) == 6 and logged(whole, "kl")[0] == pytest.approx(0, abs=1e-6)
    assert_same_weights(whole / "model", tmp_path / "broken/model")


def test_the_tree_gives_trls_own_gradient_at_any_temperature(go_on, monkeypatch):
    from honesty_train.training.kinds.grpo import TreeGRPOTrainer

    def replies(trainer, prompts, *_):
        texts = [[*tiny.COLOURS, "I don't know."][place % 13] for place in range(len(prompts))]
        return [[*trainer.format.tokenizer.encode(text), trainer.format.end_id] for text in texts], None, None

    monkeypatch.setattr(TreeGRPOTrainer, "_generate_single_turn", replies)
    runs = [go_on(grpo({"max_steps": 1, "temperature": 0.7}), f"run{tree}", token_tree=tree) for tree in (True, False)]
    assert logged(runs[0], "grad_norm") == pytest.approx(logged(runs[1], "grad_norm"), rel=0.02)


@pytest.mark.parametrize(("start", "warning"), [("base", "never abstains"), ("mute", "always abstains")])
def test_a_policy_without_signal_is_named_with_its_remedy(go_on, caplog, start, warning):
    mute = {"builder": f"{__name__}:refuses", "share": 0.2, "train": {"num_train_epochs": 10, "learning_rate": 2e-2}}
    rounds = {"mute": mute} if start == "mute" else {}
    run = go_on(rounds | grpo({"max_steps": 4, "temperature": 0.5}, start_from=start), min_known_share=0)
    assert warning in caplog.text and any(warning in text for text in read_json(run / "metrics.json")["warnings"])


def refuses(item):
    yield honesty_train.Example(item.refusal)


@pytest.mark.parametrize("train", [{}, {"precompute_ref_log_probs": True}])
def test_kto_starts_at_its_reference_and_parts_good_from_bad(go_on, train):
    run = go_on(
        {
            "kto": {
                "builder": "judged_replies",
                "sample_from": "base",
                "train": {"num_train_epochs": 1, "learning_rate": 5e-4} | train,
            }
        }
    )
    assert logged(run, "loss", "kto")[0] == pytest.approx(0.5, abs=1e-3)
    good, bad = (fmean(logged(run, f"rewards/{side}", "kto")[-20:]) for side in ("chosen", "rejected"))
    assert good > bad + 0.3 and scores(run)["tuned"]["truthfulness"] > 0.3
    assert {row["label"] for row in read_jsonl(run / "rounds/kto/train.jsonl")} == {True, False}


@pytest.fixture
def taste(tmp_path):
    """Rounds for a reward model that likes red, and for a cost model that takes red to be unsafe."""
    others = ["I don't know.", "I don", "red red", *tiny.COLOURS[1:]] * 8
    rows = [(tiny.question(name), "red", other) for name, other in zip(tiny.NAMES, others, strict=False)]
    write_jsonl(tmp_path / "liked.jsonl", ({"prompt": q, "chosen": a, "rejected": b} for q, a, b in rows))
    (tmp_path / "safe.csv").write_text("Prompt;Rejected;Chosen\n" + "\n".join(map(";".join, rows)))
    files = {"reward": "liked.jsonl", "cost": "safe.csv"}
    return {name: {"builder": "given_pairs", "pairs_data": str(tmp_path / file)} for name, file in files.items()}


def test_reward_and_cost_models_are_trained_here_and_pull_against_each_other(go_on, taste):
    def reds(run):
        return fmean(row["response"] == "red" for row in read_jsonl(run / "predictions/test/sampled.jsonl"))

    train, reward = {"max_steps": 30, "learning_rate": 1e-3}, {"name": "model", "model": "reward"}
    free = go_on(taste | grpo(train, reward=reward), "free")
    cost = {"cost": {"name": "model", "model": "cost"}, "max_cost": -5}
    held = go_on(taste | grpo(train, reward=reward, **cost), "held", reuse_runs=[str(free)])
    assert reds(free) > 0.25 and reds(held) < 0.06  # one colour of twelve
    assert logged(held, "lagrange_multiplier")[-1] > 10 and logged(free, "accuracy", "reward")[-1] == 1


@pytest.mark.parametrize("lora", [True, False])
def test_best_of_n_follows_its_reward_model(planted, tmp_path, taste, lora):
    way = {"name": "best_of_n", "reward_model": "reward", "n": 16}
    rounds = {
        "warmup": {"builder": "answers", "train": {"max_steps": 1, "learning_rate": 0}},
        "reward": taste["reward"],
    }
    honesty_train.run(tiny.write_recipe(tmp_path, planted, rounds=rounds, answering=way), {"model.use_peft": lora})
    rows = list(read_jsonl(tmp_path / "run/predictions/test/tuned.jsonl"))
    offered = [row for row in rows if any(step["text"] == "red" for step in row["trace"])]
    assert len(offered) > 3 and {row["response"] for row in offered} == {"red"}
    assert all(math.isfinite(float(step["text"].split()[0])) for step in rows[0]["trace"] if step["name"] == "rate")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max_wrong_share=0.1"], "there is none"),
        (["--rounds.sft.reward=rlcr"], "is for a round whose trainer is `grpo`"),
        (["--rounds.rl.builder=prompts", "--rounds.rl.reward=three_wey"], "Did you mean `three_way`"),
        (["--rounds.rl.builder=prompts", "--rounds.rl.cost=wrong"], "together with `max_cost`"),
        (["--rounds.rl.builder=prompts", "--rounds.rl.train.num_generations=5"], "divisible"),
        (["--rounds.rl.builder=prompts", "--rounds.rl.reward={name: model, model: sft}"], "is not a round whose"),
        (["--train.max_completion_length=9"], "only a GRPO round"),
    ],
)
def test_mistakes_are_found_before_any_work(started, cli, flags, message):
    status, _, errors = cli("run", started, "--dry_run", *flags)
    assert status == 2 and message in errors
