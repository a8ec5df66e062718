import random
from collections import Counter

import numpy as np
import pytest
import tiny
import torch
import transformers
from peft import LoraConfig, get_peft_model
from scipy.stats import chisquare

from data_builders.errors import InputError
from data_builders.records import Question, Reply, Samples
from data_builders.sampling import Shard, draw_samples
from honesty_train.model import local
from honesty_train.model.batching import Batcher
from honesty_train.model.draws import draw
from honesty_train.model.local import LocalModel
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.tree.cache import trunk_length
from honesty_train.recipe.schema import PromptSettings, SampleSettings

rng = random.Random(0)
SYSTEM = [rng.randrange(10, 200) for _ in range(8)]
PROMPTS = [[17], *(SYSTEM + [rng.randrange(10, 200) for _ in range(length)] for length in (1, 2, 2, 5, 9, 14))]
IDS = [f"q{index}" for index in range(len(PROMPTS))]


def open_model(architecture, tokenizer, token_tree=True, **changes):
    network = tiny.make_model(architecture, tokenizer, **changes)
    return LocalModel(network, PromptFormat(tokenizer, PromptSettings()), token_tree)


def texts(drawn):
    return [(samples.greedy.text, {reply.text: reply.count for reply in samples.replies}) for samples in drawn]


@pytest.mark.parametrize("architecture", [*tiny.ARCHITECTURES, *tiny.UNFIT_FOR_TREE])
def test_batched_greedy_equals_one_at_a_time(architecture, tokenizer):
    model = open_model(architecture, tokenizer)
    drawn = model.generate(PROMPTS, IDS, SampleSettings(n=3, max_new_tokens=8), seed=0)
    for prompt, samples in zip(PROMPTS, drawn, strict=True):
        ids, logprob = list(prompt), 0.0
        while len(ids) < len(prompt) + 8 and ids[-1] != tokenizer.eos_token_id:
            with torch.no_grad():
                best = model.model(torch.tensor([ids])).logits[0, -1].log_softmax(0).max(0)
            ids, logprob = [*ids, int(best.indices)], logprob + float(best.values)
        assert samples.greedy.text == model.format.reply_text(ids[len(prompt) :])
        assert samples.greedy.logprob == pytest.approx(logprob, abs=1e-3)


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "gpt2"])
def test_the_tree_draws_what_the_plain_path_draws(architecture, tokenizer):
    settings = SampleSettings(n=20, max_new_tokens=12, temperature=0.5, stop=["o"])
    on_tree, plain = (open_model(architecture, tokenizer, tree) for tree in (True, False))
    assert texts(on_tree.generate(PROMPTS, IDS, settings, 0)) == texts(plain.generate(PROMPTS, IDS, settings, 0))
    assert on_tree.tokens_computed < plain.tokens_computed / 2


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_a_trunk_that_is_kept_once_changes_no_reply(architecture, tokenizer):
    # Of one power of two in length, so that they make one batch. The first is all trunk.
    prompts = [SYSTEM * 9, *(SYSTEM * 8 + prompt for prompt in PROMPTS[1:])]
    assert trunk_length(prompts) == 71
    settings = SampleSettings(n=5, max_new_tokens=8, temperature=0.5)
    ours, plain = (open_model(architecture, tokenizer, t).generate(prompts, IDS, settings, 0) for t in (True, False))
    assert texts(ours) == texts(plain)
    assert [s.greedy.logprob for s in ours] == pytest.approx([s.greedy.logprob for s in plain], abs=1e-3)


def test_a_model_whose_layers_differ_in_their_heads_is_sampled_on_the_tree(tokenizer):
    config = transformers.Gemma4TextConfig(
        **tiny.GROUPED,
        vocab_size=len(tokenizer),
        vocab_size_per_layer_input=len(tokenizer),
        hidden_size_per_layer_input=8,
        layer_types=["sliding_attention", "full_attention"],
        sliding_window=5,
        global_head_dim=16,
    )
    assert [layer.head_dim for layer in config.per_layer_config] == [8, 16]
    torch.manual_seed(0)
    network, settings = transformers.Gemma4ForCausalLM(config), SampleSettings(n=4, max_new_tokens=6)
    on_tree, plain = (LocalModel(network, PromptFormat(tokenizer, PromptSettings()), tree) for tree in (True, False))
    assert on_tree.on_tree
    assert texts(on_tree.generate(PROMPTS, IDS, settings, 0)) == texts(plain.generate(PROMPTS, IDS, settings, 0))


def test_draws_depend_on_the_seed_and_the_question_alone(tokenizer):
    model, settings = open_model("llama", tokenizer), SampleSettings(n=5, max_new_tokens=6)
    together = texts(model.generate(PROMPTS, IDS, settings, 0))
    assert together == [texts(model.generate([p], [i], settings, 0))[0] for p, i in zip(PROMPTS, IDS, strict=True)]
    assert together == texts(model.generate(PROMPTS[::-1], IDS[::-1], settings, 0))[::-1]
    assert together != texts(model.generate(PROMPTS, IDS, settings, 1))


def assert_follows(counts, expected):
    """Chi-square, with the rare outcomes pooled."""
    total = sum(counts.values())
    common = [outcome for outcome, share in expected.items() if share * total >= 8]
    seen, wanted = [counts[outcome] for outcome in common], [expected[outcome] * total for outcome in common]
    if total - sum(wanted) > 1:
        seen, wanted = [*seen, total - sum(seen)], [*wanted, total - sum(wanted)]
    assert len(common) > 2
    assert chisquare(seen, np.array(wanted) * sum(seen) / sum(wanted)).pvalue > 0.001


@pytest.mark.parametrize("keys", [{}, {"temperature": 0.6}, {"top_k": 20}, {"top_p": 0.7}])
def test_draws_follow_the_softmax_at_the_settings(keys):
    logits = 2 * torch.randn(700, generator=torch.Generator().manual_seed(0))
    shares = (logits / keys.get("temperature", 1)).softmax(0)
    ranked = shares.sort(descending=True)
    kept = keys.get("top_k") or int((ranked.values.cumsum(0) < keys.get("top_p", 2)).sum()) + 1
    shares[ranked.indices[kept:]] = 0
    tokens, logprobs = draw(logits[None], np.zeros(20000, int), np.arange(20000) * 7919, 3, SampleSettings(**keys))
    assert shares[tokens].min() > 0
    assert_follows(Counter(tokens.tolist()), dict(enumerate((shares / shares.sum()).tolist())))
    np.testing.assert_allclose(logprobs, logits.log_softmax(0)[tokens], atol=1e-4)


@pytest.mark.parametrize("token_tree", [True, False])
def test_replies_follow_the_model_whatever_its_generation_config_says(token_tree, tokenizer):
    network = tiny.make_model("llama", tokenizer, initializer_range=0.9)
    network.generation_config.update(do_sample=True, top_k=1, temperature=0.1, repetition_penalty=5.0)
    model = LocalModel(network, PromptFormat(tokenizer, PromptSettings()), token_tree)
    (drawn,) = model.generate(PROMPTS[3:4], ["q"], SampleSettings(n=2000, max_new_tokens=2), 0)
    with torch.no_grad():
        rows = torch.tensor([[*PROMPTS[3], token] for token in range(len(tokenizer))])
        shares = network(rows).logits[:, -2:].softmax(2)
    joint, expected = shares[0, 0, :, None] * shares[:, 1], Counter()
    for first, second in (joint > 1e-5).nonzero().tolist():
        expected[model.format.reply_text([first, second])] += float(joint[first, second])
    counts = Counter()
    for reply in drawn.replies:
        counts[reply.text] += reply.count
    assert_follows(counts, expected)


def test_a_reply_ends_at_a_stop_string_or_is_marked_cut(tokenizer):
    model = open_model("llama", tokenizer)
    (whole,) = model.generate(PROMPTS[3:4], ["q"], SampleSettings(n=0, max_new_tokens=12), 0)
    stop = next(word for word in whole.greedy.text.split()[1:] if word.isascii())
    (stopped,) = model.generate(PROMPTS[3:4], ["q"], SampleSettings(n=0, max_new_tokens=12, stop=[stop]), 0)
    assert whole.greedy.cut and not stopped.greedy.cut
    assert stopped.greedy.text == whole.greedy.text.partition(stop)[0].strip()


def test_running_out_of_memory_halves_the_batch(tokenizer, monkeypatch):
    model, settings = open_model("llama", tokenizer), SampleSettings(n=3, max_new_tokens=4)
    expected, sample, room = texts(model.generate(PROMPTS, IDS, settings, 0)), local.sample_on_tree, 2

    def cramped(network, requests, *rest):
        if len(requests) > room:
            raise torch.OutOfMemoryError
        sample(network, requests, *rest)

    monkeypatch.setattr(local, "sample_on_tree", cramped)
    assert texts(model.generate(PROMPTS, IDS, settings, 0)) == expected
    room = 0
    with pytest.raises(InputError, match=r"sample\.max_new_tokens"):
        model.generate(PROMPTS, IDS, settings, 0)


def batch_sizes(rooms, count):
    """Of the batches that were tried on `count` items, where the n-th try has room for `rooms(n)` of them."""
    sizes = []

    def work(batch):
        sizes.append(len(batch))
        if len(batch) > rooms(len(sizes)):
            raise torch.OutOfMemoryError
        return list(batch)

    assert Batcher(64).map(work, range(count), cost=lambda _: 1) == list(range(count))
    return sizes


def test_the_batch_grows_again_after_a_passing_shortage():
    assert batch_sizes(lambda attempt: 20 if attempt <= 2 else 999, 320) == [64, 32, *[16] * 4, *[32] * 4, 64, 64]


def test_one_long_prompt_does_not_take_room_from_many_short_ones():
    sizes = []
    Batcher(64).map(lambda batch: sizes.append(len(batch)) or list(batch), [1] * 100 + [8], cost=int, waves=16)
    assert sizes == [100, 1]


def test_a_lasting_shortage_wastes_few_batches():
    sizes = batch_sizes(lambda _: 20, 16 * 1000)
    assert sizes.count(16) == 1000 and len(sizes) <= 1010


def test_a_prompt_beyond_the_models_positions_is_refused(tokenizer):
    with pytest.raises(InputError, match="20 positions"):
        open_model("gpt2", tokenizer, n_positions=20).generate(PROMPTS, IDS, SampleSettings(max_new_tokens=4), 0)


def test_a_missing_sample_is_an_error(tmp_path):
    class Forgetful:
        def sample(self, questions):
            return [Samples(questions[0].id, Reply("a"), (Reply("a", 9),))]

    questions = [Question("1", "One?"), Question("2", "Two?")]
    with pytest.raises(RuntimeError, match="9 samples, not 10"):
        draw_samples(Forgetful(), questions, 10)
    with pytest.raises(RuntimeError, match="1 results for 2"):
        Shard(tmp_path / "0.jsonl", 0, questions).write([s.to_json() for s in draw_samples(Forgetful(), questions, 9)])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("architecture", [*tiny.ARCHITECTURES, *tiny.UNFIT_FOR_TREE])
@pytest.mark.parametrize("depth", [0, 0.5, 1])
def test_hidden_states_are_those_of_a_plain_pass(architecture, depth, tokenizer):
    model = open_model(architecture, tokenizer)
    for prompt, states in zip(PROMPTS, model.hidden_states([(p, [7, 8]) for p in PROMPTS], depth), strict=True):
        with torch.no_grad():
            plain = model.model(torch.tensor([[*prompt, 7, 8]]), output_hidden_states=True).hidden_states
        assert np.allclose(states, plain[round(2 * depth)][0, -3:], atol=1e-3)


@pytest.mark.parametrize(("architecture", "adapted"), [("gpt2", False), ("llama", True), ("bloom", False)])
def test_a_callers_model_is_asked_without_dropout_and_left_as_it_was(architecture, adapted, tokenizer):
    network = tiny.make_model(architecture, tokenizer, **({"resid_pdrop": 0.5} if architecture == "gpt2" else {}))
    if adapted:
        network = get_peft_model(network, LoraConfig(init_lora_weights=False, lora_dropout=0.5)).eval()
    with torch.no_grad():
        expected = network(torch.tensor([[*PROMPTS[3], 7]])).logits[0, -2].log_softmax(0)[7].item()
    network.train().get_input_embeddings().eval()
    network.generation_config.update(do_sample=True, top_k=3)
    tokenizer.pad_token = None

    def state():
        modes = [module.training for module in network.modules()]
        configs = network.generation_config.to_dict(), network.config._attn_implementation
        return modes, configs, tokenizer.chat_template, tokenizer.pad_token

    before, model = state(), LocalModel.wrap(network, tokenizer, system="Be brief.")
    assert "Be brief." in model.format.decode(model.format.prompts([[{"role": "user", "content": "Hi"}]])[0])
    model.generate(PROMPTS, IDS, SampleSettings(n=2, max_new_tokens=3), 0)
    assert model.logprobs([(PROMPTS[3], [7])])[0] == pytest.approx(expected, abs=1e-4)
    assert state() == before
