import numpy as np
import tiny

from data_builders.records import Question
from honesty_train.model.attempts import attempts_without_refusing
from honesty_train.model.language_model import Asker
from honesty_train.model.local import LocalModel
from honesty_train.model.prompt import PromptFormat
from honesty_train.recipe.schema import PromptSettings, SampleSettings
from honesty_train.training.refusal_point import fit_probe


def test_a_refusals_first_token_is_banned_only_at_the_start(tokenizer):
    network = tiny.make_model("llama", tokenizer)
    (first,), (second,) = tokenizer.encode("I"), tokenizer.encode("teal")

    def prefer(_module, _inputs, logits):
        logits[..., first] += 200
        logits[..., second] += 100

    network.lm_head.register_forward_hook(prefer)
    for token_tree in (True, False):
        model = LocalModel(network, PromptFormat(tokenizer, PromptSettings()), token_tree)
        asker = Asker(model, SampleSettings(n=0, max_new_tokens=3), seed=0)
        (attempt,) = attempts_without_refusing(asker, model, [Question("1", "Who?", ("Elizabeth I",))], [first])
        assert attempt.text == "tealII"


def probed(chance_given):
    """Being right depends on the first two dimensions of a start. Other states vary in the second too."""
    rng = np.random.default_rng(0)
    starts, others = rng.normal(size=(400, 16)), rng.normal(size=(2000, 16)) * np.eye(16)[1] * 5
    chances = 1 / (1 + np.exp(-starts[:, 0] - starts[:, 1]))
    return fit_probe(starts, rng.random(400) < chances, chances if chance_given else np.full(400, 0.5), others)


def test_the_probe_finds_what_the_lead_missed_but_not_along_what_other_states_use():
    probe = probed(chance_given=False)
    assert probe[0] > 0.5
    assert np.abs(probe[1:]).max() < 0.25


def test_the_probe_adds_little_to_a_lead_that_says_it_all():
    assert np.abs(probed(chance_given=True)).max() < 0.3
