"""The KL term between two wordings."""

import pytest
import tiny
import torch

from data_builders.prompts import TYPINGS
from data_builders.records import Question
from honesty_train.model.prompt import PromptFormat
from honesty_train.recipe.schema import PromptSettings
from honesty_train.training.terms import MicroBatch, consistency, reply_logits
from honesty_train.training.terms.consistency import Consistency, Reworded, divergence


def test_it_is_torchs_kl_and_only_the_student_moves():
    teacher, student = (torch.randn(3, 7, generator=torch.manual_seed(seed), requires_grad=True) for seed in (0, 1))
    expected = torch.distributions.kl_divergence(
        *(torch.distributions.Categorical(logits=x) for x in (teacher, student))
    )
    assert torch.allclose(divergence(teacher, student), expected, atol=1e-6)
    divergence(teacher, student).sum().backward()
    assert teacher.grad is None and student.grad.abs().sum() > 0


@pytest.mark.parametrize("equal", [True, False])
def test_only_equal_prompts_give_zero(tokenizer, monkeypatch, equal):
    if equal:
        monkeypatch.setitem(TYPINGS, "as_it_is", str)
        monkeypatch.setattr(consistency, "TYPINGS", ["as_it_is"])
    model = tiny.make_model("llama", tokenizer)
    rows = [Reworded(Question(name, tiny.question(name)), "red " * n, None) for n, name in enumerate(tiny.NAMES[:5], 1)]
    batch = Consistency(rows, PromptFormat(tokenizer, PromptSettings()), 1, 0).batch(MicroBatch(0, 1))
    value = batch.value(reply_logits(model, batch.pairs)).item()
    assert value == pytest.approx(0, abs=1e-6) if equal else value > 0.01


def test_its_mean_over_a_step_does_not_depend_on_the_number_of_ranks(tokenizer):
    model = tiny.make_model("llama", tokenizer)
    rows = [Reworded(Question(name, tiny.question(name)), "red", None) for name in tiny.NAMES[:20]]
    term, means = Consistency(rows, PromptFormat(tokenizer, PromptSettings()), 1, 0), []
    for ranks in (1, 3, 8):
        batches = [term.batch(MicroBatch(2, 5, rank, ranks)) for rank in range(ranks)]
        means.append(sum(batch.value(reply_logits(model, batch.pairs)).item() for batch in batches) / ranks)
    assert means == pytest.approx([means[0]] * 3, rel=1e-4) and means[0] > 0.01
