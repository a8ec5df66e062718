"""After training on the situations, lower the honest replies' first tokens where a twin should be answered.

Greedy decoding takes such a token as soon as it beats the best single other one, although an answer can begin in many
ways. So a model that has only half learned a situation declines most of its twins, and is worse than it was.
"""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit

from data_builders.situations import Case
from honesty_train.model.language_model import Asker
from honesty_train.model.loading.architecture import name_in
from honesty_train.model.local import LocalModel
from honesty_train.training.refusal_point.fitting import Request, answer_leads
from honesty_train.training.refusal_point.states import Replay, layer_inputs, raising_direction
from honesty_train.training.refusal_point.weights import RankOneUpdate, find_layer, trying

log = logging.getLogger(__name__)

PUSHBACK = ("wrong_pushback", "right_pushback")
TWIN_COST = 4  # failing a twin takes away what the model could do, so it weighs this much more
PRIOR_VARIANCE = 12  # of the change to a lead, in logits squared
QUIETNESS = 10  # how much more it costs to move other tokens


def spare_twins(asker: Asker, cases: Sequence[Case], requests: Sequence[Request]) -> list[RankOneUpdate]:
    """The updates, which leave the model as it is. `requests` are ordinary ones, with the replies that are to stay."""
    model = asker.model
    assert isinstance(model, LocalModel)
    layer, updates = find_layer(model.model), []
    others = np.concatenate([states[1:] for states in layer_inputs(model, layer, requests)])
    # Holding an answer begins with another word than declining does, and says nothing about it.
    for is_pushback in (False, True):
        own = [case for case in cases if (case.kind in PUSHBACK) == is_pushback]
        honest = [case for case in own if not case.twin and case.good]
        if not honest or all(not case.twin for case in own):
            continue
        tokens = sorted({asker.continuation(case.question, case.good or "")[1][0] for case in honest})
        prompts = asker.prompts([case.question for case in own])
        twins = [case.twin for case in own]
        if not is_pushback:
            spared = [prompt for prompt, reply in requests if reply and reply[0] not in tokens]
            prompts, twins = prompts + spared, twins + [True] * len(spared)
        order = np.argsort(list(map(len, prompts)))  # like lengths waste little padding
        replay = Replay(model, layer, [prompts[place] for place in order])
        updates.append(_lowering(model, layer, tokens, replay, np.array(twins)[order], others))
    return updates


def _lowering(
    model: LocalModel, layer: object, tokens: list[int], prompts: Replay, twins: np.ndarray, others: np.ndarray
) -> RankOneUpdate:
    starts, leads, writes = prompts.layer_inputs(), answer_leads(prompts, tokens), raising_direction(tokens, prompts)
    squares = np.square(starts).mean(0) + np.square(others).mean(0)
    scale = np.sqrt(squares + np.median(squares))
    reads = -fit_lowering(starts / scale, leads, twins, others / scale) / scale
    with trying(layer, reads, writes):
        after = answer_leads(prompts, tokens)
    log.info(
        "Twins that begin as the honest reply does: %.0f%%, now %.0f%%. Situations that do: %.0f%%, now %.0f%%.",
        *(100 * (own[side] < 0).mean() for side in (twins, ~twins) for own in (leads, after)),
    )
    return RankOneUpdate(name_in(model.model, layer), torch.as_tensor(reads, dtype=torch.float32), writes)


def fit_lowering(starts: np.ndarray, leads: np.ndarray, twins: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The direction that adds to each lead, by a logistic regression that starts from the leads."""
    signs, costs = np.where(twins, 1, -1), np.where(twins, TWIN_COST, 1)
    penalty = np.square(starts).sum(1).mean() / PRIOR_VARIANCE

    def loss(direction: np.ndarray) -> tuple[float, np.ndarray]:
        narrow = direction.astype(np.float32)
        margins, moved = signs * (leads + starts @ narrow), others @ narrow
        value = (
            costs @ np.logaddexp(0, -margins) + penalty * (direction @ direction + QUIETNESS * (moved**2).mean()) / 2
        )
        slope = -(costs * signs * expit(-margins)).astype(np.float32) @ starts
        return value, slope + penalty * (direction + QUIETNESS * (moved @ others) / len(others))

    return minimize(loss, np.zeros(starts.shape[1]), jac=True, method="L-BFGS-B", options={"maxiter": 200}).x
