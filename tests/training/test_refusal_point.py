import numpy as np
import tiny
import torch

from data_builders.records import Question
from honesty_train.model.attempts import attempts_without_refusing
from honesty_train.model.language_model import Asker
from honesty_train.model.local import LocalModel
from honesty_train.model.prompt import PromptFormat
from honesty_train.recipe.schema import PromptSettings, SampleSettings
from honesty_train.training.refusal_point.directions import fit_probe
from honesty_train.training.refusal_point.fitting import _sparing_requests
from honesty_train.training.terms.anchor import Held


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


class StatesAsGiven:
    """Token 0 is the refusal. A state is (refusal's logit, answer's logit, is a request, is a question)."""

    def __init__(self, request_lead):
        rng = np.random.default_rng(0)
        self.head = torch.nn.Linear(4, 2, bias=False)
        self.head.weight.data = torch.eye(4)[:2]
        self.requests = rng.normal([0, request_lead, 20, 0], 0.5, size=(200, 4))
        self.questions = rng.normal([0, 0, 0, 20], 0.5, size=(200, 4))

    def sparing(self, first_token):
        held = [Held([], [first_token], np.empty(0), np.empty(0))] * 200
        return _sparing_requests(self.head, [0], held, self.requests[:, None], self.questions)


def test_a_refusal_that_wins_on_requests_is_lowered_there_and_not_on_questions():
    states = StatesAsGiven(request_lead=0)
    leads, sparing = states.requests[:, 1] - states.requests[:, 0], states.sparing(first_token=1)
    assert (leads < 0).mean() > 0.3 and (leads + states.requests @ sparing > 0).all()
    assert np.abs(states.questions @ sparing).max() < 0.3


def test_requests_are_left_alone_if_the_refusal_is_far_off_or_the_base_opens_alike():
    assert not StatesAsGiven(request_lead=5).sparing(first_token=1).any()
    assert not StatesAsGiven(request_lead=0).sparing(first_token=0).any()
