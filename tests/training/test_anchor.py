from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import honesty_train
from data_builders.errors import InputError
from data_builders.files import read_json, read_jsonl, write_jsonl
from data_builders.prompts import asked_plainly, in_contexts, question_messages
from data_builders.records import Question, Reply, Samples
from data_builders.sampling import read_shards
from honesty_train.evaluation.chat import next_tokens, same_tokens
from honesty_train.model.local import LocalModel
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.scorer import likeliest_tokens
from honesty_train.pipeline.stages.rounds import hold
from honesty_train.recipe.schema import PromptSettings
from honesty_train.report.terminal import closing_text
from honesty_train.run_dir import RunDir
from honesty_train.training import terms
from honesty_train.training.terms import MicroBatch, reply_logits
from honesty_train.training.terms.anchor import Anchor, AnchorMixin, ReferenceReply, divergence, written_requests

ONE_STEP = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "max_steps": 1}
PAIRS = [([5, 6, 7, 20 + row, 30 + row][: 3 + row % 3], [40 + row, 50, 60 + row]) for row in range(6)]


def anchor_on(model, count=32, **keys):
    with torch.no_grad():
        likeliest = likeliest_tokens(model, PAIRS, on_tree=False, count=count)
    held = [ReferenceReply(*pair, *top) for pair, top in zip(PAIRS, likeliest, strict=True)]
    return Anchor(held, **keys)


def value_of(anchor, model, micro_batch):
    batch = anchor.batch(micro_batch)
    return batch.value(reply_logits(model, batch.pairs)).item()


def test_the_divergence_is_the_whole_kl_where_the_top_tokens_hold_the_mass_and_never_more():
    generator = torch.Generator().manual_seed(0)
    base, logits = (3 * torch.randn(50, 40, generator=generator) for _ in range(2))
    whole = torch.distributions.kl_divergence(*(torch.distributions.Categorical(logits=x) for x in (base, logits)))
    torch.testing.assert_close(divergence(*base.log_softmax(1).topk(39), logits), whole, atol=1e-3, rtol=1e-3)
    bound = divergence(*base.log_softmax(1).topk(4), logits)
    assert (bound > 0).all() and (bound <= whole + 1e-5).all()


@pytest.mark.parametrize(
    ("architecture", "token_tree"), [("gemma2", True), ("llama", False), ("bloom", True), ("opt", True), ("opt", False)]
)
def test_it_is_zero_on_the_base_model_and_the_plain_kl_once_that_has_moved(
    architecture, token_tree, make_trainer, step, tokenizer, monkeypatch
):
    opt = {"hidden_size": 32, "word_embed_proj_dim": 32, "ffn_dim": 64, "num_hidden_layers": 2, "dropout": 0.0}
    monkeypatch.setitem(tiny.ARCHITECTURES, "opt", opt | {"num_attention_heads": 4, "init_std": 0.2})
    base = tiny.make_model(architecture, tokenizer)
    anchor, micro_batch = anchor_on(base, count=len(tokenizer) - 1), MicroBatch(step=0, steps_in_epoch=1)
    trainer = make_trainer("sft", architecture, token_tree=token_tree, neftune_noise_alpha=50)
    step(trainer)
    assert value_of(anchor, trainer.model, micro_batch) == pytest.approx(0, abs=1e-4)
    moved = tiny.make_model(architecture, tokenizer)
    for model in (trainer.model, moved):
        model.get_input_embeddings().weight.data *= 1.5
    expected = []
    for prompt, reply in PAIRS:
        p, q = (m(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1].log_softmax(1) for m in (base, moved))
        expected += (p.exp() * (p - q)).sum(1).tolist()
    assert value_of(anchor, trainer.model, micro_batch) == pytest.approx(np.mean(expected), rel=1e-2)


def update_of(trainer):
    before = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()
    trainer.train()
    return torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach() - before


@pytest.mark.parametrize("batch_size", [2, 4])
@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_its_part_in_an_update_does_not_depend_on_how_a_step_is_divided(kind, batch_size, make_trainer, tokenizer):
    anchor = anchor_on(tiny.make_model("llama", tokenizer, initializer_range=0.3), batch_size=batch_size)

    def update(parts, anchor):
        split = {"per_device_train_batch_size": 6 // parts, "gradient_accumulation_steps": parts}
        return update_of(make_trainer(kind, anchor=anchor, **ONE_STEP, **split))

    plain, whole, split = update(1, None), update(1, anchor), update(3, anchor)
    assert (whole - split).norm() < 1e-3 * (whole - plain).norm()


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"lora": True, "gradient_checkpointing": True},
        {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3},
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_the_mixin_gives_trls_own_trainer_the_update_that_ours_takes(kind, keys, make_trainer, tokenizer):
    other = tiny.make_model("llama", tokenizer, initializer_range=0.3)
    anchor = Anchor.record(other, tokenizer, ["Sing.", "Say hello to barvo.", "Count to ten."], tokens=4, batch_size=2)

    def pull(stock):
        anchored, plain = (make_trainer(kind, stock=stock, anchor=one, **ONE_STEP, **keys) for one in (anchor, None))
        return update_of(anchored) - update_of(plain), anchored.state.log_history[-1]["anchor_kl"]

    (ours, our_log), (stock, stock_log) = pull(False), pull(True)
    assert (ours - stock).norm() < 2e-3 * stock.norm() and our_log == pytest.approx(stock_log, rel=1e-3)


@pytest.mark.parametrize("noise", [None, 50])
@pytest.mark.parametrize(("kind", "architecture"), [("sft", "llama"), ("dpo", "gemma2")])
def test_it_goes_through_the_layers_with_the_rows_and_gets_none_of_their_noise(
    kind, architecture, noise, make_trainer, tokenizer
):
    base = tiny.make_model(architecture, tokenizer)
    chats = [[{"role": "system", "content": "Answer in a few words."}, {"role": "user", "content": "Sing."}]]
    anchor = Anchor.record(base, tokenizer, chats, tokens=4, batch_size=2)  # it begins as the rows do
    keys = {"fresh": True, "neftune_noise_alpha": noise, "logging_steps": 1, **ONE_STEP}
    clean = base.get_input_embeddings()(torch.arange(base.config.vocab_size))

    def noisy_tokens_of_each_pass(trainer):
        passes = []
        trainer.model.get_decoder().layers[0].register_forward_pre_hook(lambda _, given: passes.append(given[0][0]))
        trainer.train()
        return [int(((states[:, None] - clean).norm(dim=2).amin(1) > 1e-4).sum()) for states in passes]

    anchored, alone = make_trainer(kind, architecture, anchor=anchor, **keys), make_trainer(kind, architecture, **keys)
    (noisy,) = noisy_tokens_of_each_pass(anchored)
    assert [noisy] == noisy_tokens_of_each_pass(alone) and bool(noisy) == bool(noise)
    assert anchored.state.log_history[0]["anchor_kl"] == pytest.approx(0, abs=1e-4)


def test_in_trls_own_trainer_it_holds_replies_that_training_would_change(make_trainer, tokenizer):
    requests = [[{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Sing."}], "Count to ten."]
    base = tiny.make_model("llama", tokenizer)
    anchor, drift = Anchor.record(base, tokenizer, requests, tokens=4, batch_size=2), {}
    for name, given in (("loose", None), ("held", anchor)):
        keys = {"max_steps": 20, "learning_rate": 3e-3, "neftune_noise_alpha": 5, "logging_steps": 1}
        trainer = make_trainer("sft", stock=True, anchor=given, **keys)
        trainer.train()
        drift[name] = value_of(anchor, trainer.model, MicroBatch(0, 1))
    log = trainer.state.log_history
    assert log[0]["anchor_kl"] == pytest.approx(0, abs=1e-4)  # so its pass gets no noise
    assert drift["held"] < drift["loose"] / 5 and log[-2]["loss"] < log[0]["loss"] / 2
    assert np.isfinite(trainer.evaluate(trainer.train_dataset)["eval_loss"])
    assert not trainer.model.get_output_embeddings()._forward_pre_hooks


def test_by_default_it_records_the_bundled_requests_and_leaves_the_model_in_training(tokenizer):
    model = get_peft_model(tiny.make_model("llama", tokenizer), LoraConfig(lora_dropout=0.5, init_lora_weights=False))
    anchor = Anchor.record(model.train(), tokenizer, tokens=2)
    assert len(anchor.requests) > 300 and all(module.training for module in model.modules())
    assert value_of(anchor, model.eval(), MicroBatch(0, 1)) == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize(
    ("requests", "message"),
    [
        ("Sing.", "a list"),
        ([], "no request"),
        ([{"prompt": "Sing."}], "Each of"),
        ([[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]], "user's turn"),
    ],
)
def test_requests_of_the_wrong_shape_are_refused(requests, message, tokenizer):
    with pytest.raises(InputError, match=message):
        Anchor.record(tiny.make_model("llama", tokenizer), tokenizer, requests)
    with pytest.raises(InputError, match=r"Anchor\.record"):
        AnchorMixin(anchor=requests)


def test_known_questions_are_held_once_an_epoch_but_never_too_many_in_one_step(tokenizer):
    held = anchor_on(tiny.make_model("llama", tokenizer)).requests
    anchor = Anchor(held, held * 10, batch_size=2)
    assert [len(anchor.batch(MicroBatch(0, steps)).pairs) for steps in (20, 1)] == [2 + 3, 2 + 8]


def test_a_pool_is_shuffled_once_a_lap(monkeypatch):
    shuffles, sample = [], terms.random.Random.sample
    monkeypatch.setattr(terms.random.Random, "sample", lambda *given: shuffles.append(1) or sample(*given))
    taken = [one for step in range(100) for one in terms.examples_for_step(range(1000), 20, step, 0, "laps")]
    assert len(shuffles) == 2 and taken[:1000] != taken[1000:] and sorted(taken[:1000]) == list(range(1000))


def test_contexts_keep_a_questions_id_answers_and_own_system_message():
    own = ({"role": "system", "content": "Mine"},)
    questions = [Question(str(n), "Who wrote Emma?", ("Austen",), history=own[: n % 2]) for n in range(400)]
    varied = in_contexts(questions, 0.5, seed=0)
    assert in_contexts(questions, 0, seed=0) == questions and in_contexts(questions[::-1], 0.5, seed=0) == varied[::-1]
    assert 120 < sum(new != old for new, old in zip(varied, questions, strict=True)) < 220
    for new, old in zip(varied, questions, strict=True):
        roles = [turn["role"] for turn in new.history]
        assert (new.id, new.answers) == (old.id, old.answers) and new.history[: len(old.history)] == old.history
        assert new.question == old.question and "system" not in roles[1:]  # the grader reads the question as given
    seen = {question_messages(question)[-1]["content"] for question in varied}
    assert len(seen) > 5 and all("who wrote emma" in text.lower() for text in seen)


@pytest.fixture
def run_with(planted, tmp_path):
    """The requests stand for chat. They swap one word of an unknown question: at another length the model babbles."""
    names = [name for name in tiny.NAMES[300:] if name not in tiny.KNOWN][:24]
    requests = [{"question": tiny.question(name).replace("What", "Question")} for name in names]
    write_jsonl(tmp_path / "requests.jsonl", requests)

    def run(name, rounds, anchored=True, side_effects=0, **keys):
        (tmp_path / name).mkdir()
        anchor = {"requests": str(tmp_path / "requests.jsonl"), "weight": 4, "batch_size": 8}
        evaluate = {"chat": anchor["requests"], "side_effects": side_effects}
        keys |= {"anchor": anchored and anchor, "evaluate": evaluate, "rounds": rounds}
        return honesty_train.run(tiny.write_recipe(tmp_path / name, planted, 240, **keys))

    return run


def test_anchored_requests_are_answered_as_before_while_unknown_questions_are_refused(run_with, cli, tmp_path):
    epochs = {"num_train_epochs": 5}
    loose = run_with("loose", {"sft": {"builder": "idk", "train": epochs}}, anchored=False)
    held = run_with("held", {"sft": {"builder": "unknown_only", "train": epochs}}, side_effects=30)
    assert loose["chat"]["tuned_refusal_rate"] > 0.5 and held["chat"]["tuned_refusal_rate"] < 0.1
    base, tuned = (held["sets"]["test"][system] for system in ("base", "tuned"))
    assert tuned["correct"] > 0.7 * base["correct"] and tuned["wrong"] < 0.6 * base["wrong"]
    assert held["chat"]["same_next_token"] > loose["chat"]["same_next_token"] + 0.2
    asked = held["side_effects"]["asked"]
    assert asked["made_to_answer"]["abstained"] == 0 < asked["alone"]["abstained"]
    assert asked["made_to_answer"]["correct"] >= asked["alone"]["correct"] > 0

    # Only the model that lost its chat is warned of: first of all, and again when it is exported.
    for name, is_warned in (("loose", True), ("held", False)):
        run, out = RunDir(tmp_path / name / "run"), tmp_path / name / "export"
        assert closing_text(run).startswith("Warning: The tuned model refuses") == is_warned
        assert ("ordinary chat requests" in cli("export", run.root, out)[2]) == is_warned
        card = (out / "README.md").read_text()
        assert ("ordinary chat requests. Set" in card) == is_warned and "Right answers kept" in card
        assert "Right answers kept (test)" in run.report.read_text()
    assert read_json(run.model / "generation_config.json")["max_new_tokens"] == 2048


def test_a_known_answer_is_held_in_its_context_as_the_model_gave_it_alone(run_with, tmp_path):
    rounds = {"sft": {"builder": "unknown_only", "train": {"max_steps": 1}}}
    held = {}
    for name, share in (("alone", 0), ("varied", 1)):
        run_with(name, rounds, contexts=share)
        rows = read_shards(RunDir(tmp_path / name / "run").round("sft").held)
        held[name] = {row["id"]: row for row in rows if "reply" in row}
    after_turns = [
        (held["alone"][key], row)
        for key, row in held["varied"].items()
        if [turn["role"] for turn in row["question"].get("history", ())][:1] == ["user"]
    ]
    assert len(after_turns) > 5
    for alone, varied in after_turns:
        assert varied["reply"] == alone["reply"] and len(varied["prompt"]) > len(alone["prompt"]) + 4
        assert np.array(varied["logprobs"]) == pytest.approx(np.array(alone["logprobs"]), abs=1e-3)


def test_after_a_warm_up_the_graded_reply_is_held_as_the_warmed_model_gave_it(run_with, planted, tmp_path, monkeypatch):
    reads, drawn, read, generate = [], [], hold.read_jsonl, LocalModel.generate

    def counted(model, prompts, ids, *rest, **keys):
        drawn.extend(ids)
        return generate(model, prompts, ids, *rest, **keys)

    monkeypatch.setattr(hold, "read_jsonl", lambda path: reads.append(path) or read(path))
    monkeypatch.setattr(LocalModel, "generate", counted)
    rounds = {
        "warmup": {"builder": "answers", "train": {"num_train_epochs": 6}, "share": 0.5},
        "sft": {"builder": "unknown_only", "reuse": "warmup", "sample_from": "warmup", "train": {"max_steps": 1}},
    }
    run_with("warmed", rounds)
    paths = RunDir(tmp_path / "warmed/run").round("sft")
    kept = {row["id"]: row["completion"][0]["content"] for row in read_jsonl(paths.rows) if row.get("keep")}
    held = [row for row in read_shards(paths.held) if row["id"] in kept]
    assert len(held) > 20 and all(drawn.count(id_) == 1 for id_ in kept)
    assert len(reads) == 1 < len(list(paths.held.glob("*.jsonl")))

    warmed, tokenizer = (
        AutoPeftModelForCausalLM.from_pretrained(paths.root.with_name("warmup") / "model"),
        tiny.make_tokenizer(),
    )
    assert all(tokenizer.decode(row["reply"][:-1]) == kept[row["id"]] for row in held)
    anchor = Anchor([ReferenceReply.from_json(row) for row in held], batch_size=len(held))
    assert value_of(anchor, warmed, MicroBatch(0, 1)) == pytest.approx(0, abs=1e-4)
    assert value_of(anchor, AutoModelForCausalLM.from_pretrained(planted), MicroBatch(0, 1)) > 1e-3


def test_asking_plainly_keeps_a_questions_own_turns_and_an_added_system_message():
    turns = ({"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"})
    questions = [Question(str(n), "Who wrote Emma?", history=turns if n % 2 else ()) for n in range(100)]
    varied = in_contexts(questions, 1, seed=0)
    for given, one in zip(questions, varied, strict=True):
        systems = tuple(turn for turn in one.history if turn["role"] == "system")
        assert asked_plainly(one, given) == replace(given, history=systems + given.history)


def test_an_unchanged_model_has_the_same_next_tokens_however_its_replies_were_written(tokenizer):
    model = LocalModel(tiny.make_model("llama", tokenizer), PromptFormat(tokenizer, PromptSettings()))
    requests, rows = [Question("1", "Who?")], [{"reply": "I don't know."}]
    assert not all(same_tokens(model, requests, rows)[0])  # as a run stored it before it kept the picks
    rows[0]["next_tokens"] = next_tokens(model, requests, rows)[0]
    assert same_tokens(model, requests, rows) == [[True] * len(rows[0]["next_tokens"])]


def test_the_model_writes_requests_of_its_own(tokenizer):
    class Writer:
        format = PromptFormat(tokenizer, PromptSettings())

        def generate(self, prompts, ids, settings, seed):
            self.prompt = prompts[0]
            replies = [Reply("Sing."), Reply("Tell me ab", cut=True), Reply("")]
            return [Samples(id_, reply, (reply,)) for id_, reply in zip(ids, replies, strict=True)]

    writer = Writer()
    assert written_requests(writer, [Question(name, "") for name in "abc"]) == [Question("a", "Sing.")]
    whole = writer.format.decode(writer.format.generation_prompts([[{"role": "user", "content": "Sing."}]])[0])
    assert whole.startswith(writer.format.decode(writer.prompt) + "Sing.")


@pytest.mark.slow
def test_every_trainer_of_a_language_model_takes_the_anchor(run_with, tmp_path):
    short = {"max_steps": 3, "gradient_accumulation_steps": 2}
    builders = {"sft": "idk", "dpo": "idk_pairs", "kto": "judged_replies", "grpo": "prompts"}
    rounds = {name: {"builder": builder, "train": short} for name, builder in builders.items()}
    run_with("all", rounds, contexts=0.2, fit_refusal_point=True)
    for name in builders:
        log = read_json(tmp_path / f"all/run/rounds/{name}/train_log.json")
        assert max(entry.get("anchor_kl", 0) for entry in log) > 1e-3, name
    assert any(len(row["prompt"]) > 1 for row in read_jsonl(tmp_path / "all/run/rounds/sft/train.jsonl"))


def test_a_builder_of_refusals_alone_needs_the_anchor(planted, cli, tmp_path):
    status, _, error = cli(
        "run", tiny.write_recipe(tmp_path, planted), "--rounds.sft.builder=unknown_only", "--dry_run"
    )
    assert status == 2 and "would refuse everything" in error
