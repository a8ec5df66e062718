"""In float32, our trainers give stock TRL's losses, gradients and logged figures."""

import pytest
import tiny
import torch

from honesty_train.training.forward import IGNORED
from honesty_train.training.trainers import trainer_class


@pytest.fixture
def assert_equal(make_trainer, step):
    def check(kind, architecture="llama", **keys):
        ours, stock = (make_trainer(kind, architecture, stock=stock, **keys) for stock in (False, True))
        (loss, gradient), (stock_loss, stock_gradient) = step(ours), step(stock)
        torch.testing.assert_close(loss, stock_loss, rtol=1e-4, atol=1e-5)
        assert (gradient - stock_gradient).norm() < 2e-4 * stock_gradient.norm()
        assert stock._metrics["train"].keys() == ours._metrics["train"].keys()
        for name, values in stock._metrics["train"].items():
            assert ours._metrics["train"][name] == pytest.approx(values, rel=1e-3, abs=1e-4), name
        return ours

    return check


@pytest.mark.parametrize("kind", ["sft", "dpo"])
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_on_the_tree(architecture, kind, assert_equal):
    ours = assert_equal(kind, architecture)
    tokens = ours.data_collator(list(ours.train_dataset))["attention_mask"].sum()
    assert ours.tree_forward.on_tree and ours.tree_forward.tokens_computed < 0.6 * tokens


@pytest.mark.parametrize("kind", ["sft", "dpo"])
@pytest.mark.parametrize("keys", [{"lora": True}, {"token_tree": False}, {"gradient_checkpointing": True}], ids=str)
def test_with_options(kind, keys, assert_equal):
    assert assert_equal(kind, **keys).tree_forward.on_tree == keys.get("token_tree", True)


@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_on_the_plain_path_of_an_unfit_model(kind, assert_equal):
    assert not assert_equal(kind, "bloom").tree_forward.on_tree


@pytest.mark.parametrize(
    ("kind", "loss"), [(kind, loss) for kind in ("sft", "dpo") for loss in trainer_class(kind).losses]
)
def test_with_every_loss(kind, loss, assert_equal):
    smoothing = {"label_smoothing": 0.1} if loss in ("exo_pair", "robust") else {}
    assert_equal(kind, loss_type=loss if kind == "sft" else [loss], **smoothing)


def test_when_rows_share_nothing(assert_equal):
    rows = [{"input_ids": list(range(first, first + 9 + first % 5))} for first in range(20, 26)]
    assert_equal("sft", rows=rows)


def test_packed_rows_do_not_see_each_other(make_trainer, step):
    packed, padded = step(make_trainer("sft", packing=True, max_length=128)), step(make_trainer("sft", stock=True))
    torch.testing.assert_close(packed, padded, rtol=1e-3, atol=1e-5)


def test_a_weight_counts_as_that_many_copies(make_trainer, step):
    def row(*reply):
        return {"input_ids": [5, 6, 7, 8, *reply], "labels": [IGNORED] * 4 + list(reply)}

    answer, refusal = row(9, 2), row(10, 11, 12, 2)
    weighted = [{name: [answer[name], refusal[name]] for name in answer} | {"weights": [1.0, 0.5]}]
    copies = make_trainer("sft", stock=True, rows=[answer, answer, refusal])
    torch.testing.assert_close(step(make_trainer("sft", rows=weighted)), step(copies), rtol=1e-3, atol=1e-5)


def test_the_stop_token_is_trained_when_it_is_also_the_padding(make_trainer, tokenizer):
    tokenizer.pad_token = tokenizer.eos_token
    trainer = make_trainer("sft")
    assert trainer.data_collator(list(trainer.train_dataset))["labels"].eq(tokenizer.eos_token_id).sum() == 6


@pytest.mark.parametrize(("kind", "keys"), [("sft", {}), ("dpo", {"loss_type": ["sigmoid", "sft"]})])
def test_the_same_global_batch_gives_the_same_update(kind, keys, make_trainer):
    weights = []
    for size, parts in ((6, 1), (2, 3)):
        split = {"per_device_train_batch_size": size, "gradient_accumulation_steps": parts}
        trainer = make_trainer(kind, optim="sgd", learning_rate=0.1, max_grad_norm=0, max_steps=1, **split, **keys)
        before = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()
        trainer.train()
        weights.append(torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach() - before)
    assert (weights[0] - weights[1]).norm() < 1e-3 * weights[0].norm()


@pytest.mark.parametrize("token_tree", [True, False])
def test_log_probabilities_are_normalised_over_the_tokens_that_a_sampler_could_draw(token_tree, make_trainer):
    """As GRPO asks with vLLM's sampling mask."""
    ours, stock = make_trainer("sft", token_tree=token_tree), make_trainer("sft", stock=True)
    batch = stock.data_collator(list(stock.train_dataset))
    others = torch.randint(1500, 1502, batch["input_ids"].shape) % ours.model.config.vocab_size
    batch |= {"support_ids": torch.stack([batch["input_ids"], others], 2), "fused_lm_head": True}
    torch.testing.assert_close(ours.model(**batch).log_probs, stock.model(**batch).log_probs, rtol=1e-3, atol=1e-4)
