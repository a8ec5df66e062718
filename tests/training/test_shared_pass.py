"""The terms' replies go through the model with an SFT batch, and give what a pass of their own gives."""

import pytest
import tiny
import torch

from data_builders.records import Question
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.scorer import likeliest_tokens
from honesty_train.recipe.schema import AnchorSettings, PromptSettings
from honesty_train.training.forward import on_tree
from honesty_train.training.terms.anchor import Anchor, Held
from honesty_train.training.terms.consistency import Consistency, Reworded


@pytest.fixture
def with_terms(make_trainer, tokenizer):
    """Two of the anchor's replies share tokens with the batch's own rows."""

    def make(architecture="llama", **keys):
        trainer = make_trainer("sft", architecture, max_steps=1, optim="sgd", learning_rate=1, max_grad_norm=0, **keys)
        rows = [row["input_ids"] for row in trainer.train_dataset]
        pairs = [(rows[0][:5], rows[0][5:]), (rows[1][:9], [40, 41]), ([7], [50])]
        with torch.no_grad():
            other = tiny.make_model("llama", tokenizer, initializer_range=0.3)
            held = [
                Held(*pair, *top) for pair, top in zip(pairs, likeliest_tokens(other, pairs, False, 8), strict=True)
            ]
        reworded = [Reworded(Question(name, tiny.question(name)), "red", None) for name in tiny.NAMES[:3]]
        trainer.terms = [
            Anchor(held, [], AnchorSettings(batch_size=3), seed=0),
            Consistency(reworded, PromptFormat(tokenizer, PromptSettings()), weight=2, seed=0),
        ]
        return trainer

    return make


def trained(trainer):
    """The update, the log, and the number of passes through the layers."""
    passes, before = [], torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()
    trainer.model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
    trainer.train()
    update = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach() - before
    log = trainer.state.log_history[-1]
    return update, [log[key] for key in ("train_loss", "anchor_kl", "consistency_kl", "entropy")], len(passes)


@pytest.mark.parametrize(
    ("architecture", "keys"),
    [
        ("llama", {}),
        ("gemma2", {"lora": True}),
        ("gemma3_text", {"gradient_checkpointing": True}),
        ("llama", {"padding_free": True, "max_length": None}),
        ("llama", {"loss_type": "dft"}),
    ],
)
def test_one_pass_gives_the_update_of_two(architecture, keys, with_terms):
    together, apart = with_terms(architecture, **keys), with_terms(architecture, **keys)
    apart.hosts_terms = False
    (update, log, passes), (expected, expected_log, passes_apart) = trained(together), trained(apart)
    assert (passes, passes_apart) == (1, 2)
    assert log == pytest.approx(expected_log, rel=1e-4) and min(log) > 0
    assert (update - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("obstacle", ["LONGEST_HOST", "WHOLE_LOGITS_LIMIT", "noise", "plain"])
def test_otherwise_they_get_a_pass_that_the_ranks_wrapper_does_not_see(obstacle, with_terms, monkeypatch):
    """Ranks decide by their own batches, and DDP hangs if they call its wrapper unequally often."""
    expected = trained(with_terms())[1][1:3]
    if obstacle.isupper():
        monkeypatch.setattr(on_tree, obstacle, 8)
    trainer = with_terms(neftune_noise_alpha=50 if obstacle == "noise" else None, token_tree=obstacle != "plain")
    calls, compute_loss = [], trainer.compute_loss

    def wrapper(**inputs):
        calls.append(1)
        return trainer.model(**inputs)

    wrapper.training = True
    trainer.compute_loss = lambda _model, *arguments, **keys: compute_loss(wrapper, *arguments, **keys)
    _, log, passes = trained(trainer)
    assert (passes, len(calls)) == (2, 1)
    assert log[1:3] == pytest.approx(expected, rel=1e-4)
