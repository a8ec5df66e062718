"""From validation questions and ordinary requests to the update that sets the refusal point.

The update reads three linear directions of its layer's input. A marker of the start of an answer shifts the refusal's
logit there. A probe adds what the input says about being right and the logits leave out. A marker of the start of a
chat reply keeps refusals out of chat.
"""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
import torch
from scipy.special import logit
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold

from data_builders.errors import InputError
from data_builders.grading import is_refusal
from data_builders.grading.graders import review
from data_builders.plugins import Spec
from data_builders.questions import questions_from_rows
from data_builders.records import Grader, Question, Reply
from honesty_train.judges import make_grader
from honesty_train.model.attempts import insisted_answers, refusal_tokens
from honesty_train.model.language_model import Asker
from honesty_train.model.local import LocalModel
from honesty_train.model.scorer import name_in
from honesty_train.model.tree import Ids, shared_length
from honesty_train.recipe.schema import SampleSettings
from honesty_train.training.refusal_point import MIN_OF_EACH
from honesty_train.training.refusal_point.states import Replay, layer_inputs, raising_direction
from honesty_train.training.refusal_point.weights import (
    RankOneUpdate,
    add_to_model,
    check_changeable,
    find_layer,
    trying,
)
from honesty_train.training.terms.anchor import Anchor

log = logging.getLogger(__name__)

MOST_QUESTIONS = 4096
MOST_REQUESTS = 512
REFUSED_QUESTIONS = 32
STATES_AT_ONCE = 128  # questions; a long reasoning has a state for each of its tokens
REQUEST_STATES = 4  # of each reply, after its start
OTHER_STATES = 16384  # at most, from the rest of the replies to all questions
SPARED_SHARE = 0.99  # of the requests
REQUEST_LEAD = 1.0  # logits; training saw these requests, so new ones come closer to a refusal
TOLERATED_REFUSALS = 0.03  # of the requests
TOLERATED_MISS = 0.1  # of the questions
# Chosen on ParaRel's development questions, where halving or doubling either changes little.
PROBE_VARIANCE = 6  # expected of its log-odds before it sees the validation questions
PROBE_QUIETNESS = 10  # how much more it costs to move other states
MARKER_PENALTY = 0.1  # times a marked state's squared length
USUAL_MOVE = 3  # logits
LEAST_SLOPE = 0.5  # log-odds for each logit; a flatter curve would turn small log-odds into many logits
SIGNIFICANT = 1.65  # standard errors
LEAST_AUROC = 0.6
MOST_ROUNDS = 4
MOST_TRIALS = 8
NEAR_ENOUGH = 0.1  # logits
CLEAR_LEAD = 1.0  # logits; a point at the outermost lead would leave its reply to rounding

Request = tuple[Ids, Ids]  # an ordinary request's prompt, and the reply that is to stay


@dataclass(frozen=True)
class RefusalPoint:
    update: RankOneUpdate | None  # None where nothing needs to change, or nothing could be fitted
    shortfalls: list[str]  # what could not be done, each with its remedy


@dataclass(frozen=True)
class States:
    """A layer's inputs, one in each row."""

    answer_prompts: list[Ids]  # for each question, all that comes before its answer
    answers: np.ndarray  # where each answer begins
    requests: np.ndarray  # where the reply to each request begins
    others: np.ndarray  # all else that the model writes

    def all_but_answers(self) -> np.ndarray:
        return np.vstack([self.others, self.requests])


def set_refusal_point(
    model: Any,
    tokenizer: Any,
    validation: Iterable[Mapping[str, Any]],
    wrong_cost: float = 1.5,
    *,
    refusal: str = "I don't know.",
    grader: Spec = "match",
    anchor: Anchor | None = None,
    max_new_tokens: int = 32,
    system: str | None = None,
    template_kwargs: Mapping[str, Any] | None = None,
) -> list[str]:
    """Changes a trained model so that, under greedy decoding, it refuses where answering does not pay.

    One linear layer changes, or its adapter if the model has one, so `save_pretrained` keeps the point.

    Args:
        model: A causal language model that has learned the refusal: plain, or with one LoRA adapter of peft's.
        tokenizer: Its tokenizer.
        validation: Dicts or a `Dataset` with `question` and `answers`, which training did not see. A few hundred do.
        wrong_cost: What a wrong answer costs, where a right one earns 1 and a refusal 0.
        refusal: The wording that the model was taught.
        grader: As in a recipe.
        anchor: Its requests are kept free of refusals. By default, the bundled everyday requests are.
        max_new_tokens: Of an answer.
        system: A system message for the questions that have none.
        template_kwargs: For the chat template, as `{"enable_thinking": True}`.

    Returns:
        What could not be done, each with its remedy. These are logged as warnings too.

    Example:
        >>> set_refusal_point(trainer.model, tokenizer, validation, wrong_cost=3)
        >>> trainer.save_model("honest")
    """
    if not (0 < wrong_cost < math.inf and max_new_tokens >= 1 and refusal.strip()):
        raise InputError("`wrong_cost` and `max_new_tokens` must be above 0, and `refusal` must have words.")
    questions = [q for q in questions_from_rows(validation) if q.answers or not q.answerable]
    if len(questions) < 2 * MIN_OF_EACH:
        raise InputError(
            f"`validation` has {len(questions)} questions with `answers`, and the fit takes {MIN_OF_EACH} that the "
            f"model gets right and {MIN_OF_EACH} that it gets wrong. Give a few hundred."
        )
    local = LocalModel.wrap(model, tokenizer, system=system, template_kwargs=template_kwargs)
    check_changeable(model)
    grading = make_grader(grader, [refusal])
    recorded = anchor or Anchor.record(model, tokenizer, tokens=16, system=system, template_kwargs=template_kwargs)
    requests = []
    for request in recorded.requests:
        # Recorded after training, a reply may itself be a refusal, which is not to stay.
        refused = not anchor and is_refusal(local.format.reply_text(request.reply, []), [refusal])
        requests.append((request.prompt, [] if refused else request.reply))

    asker = Asker(local, SampleSettings(n=0, max_new_tokens=max_new_tokens), seed=0, trained=True)
    point = fit_refusal_point(asker, questions, grading, [refusal], wrong_cost, requests)
    if point.update:
        add_to_model(point.update, model)
    for shortfall in point.shortfalls:
        log.warning("%s", shortfall)
    return point.shortfalls


def fit_refusal_point(
    asker: Asker,
    questions: Sequence[Question],
    grader: Grader,
    refusals: Sequence[str],
    wrong_cost: float,
    requests: Sequence[Request] = (),
    samples: Mapping[str, Sequence[Reply]] | None = None,
) -> RefusalPoint:
    """Finds the update under which the model answers a question where its odds of being right exceed `wrong_cost`.

    It also keeps refusals from `requests`, whether or not the questions allow a fit. `samples` holds, by question id,
    the replies that stand in for a missing reference answer. The model is left as it is.
    """
    model, samples = asker.model, samples or {}
    assert isinstance(model, LocalModel)
    gradable = [q for q in questions if q.answers or not q.answerable or q.id in samples]
    questions, requests = (gradable or questions)[:MOST_QUESTIONS], requests[:MOST_REQUESTS]
    if not questions:
        return RefusalPoint(None, [_too_few(0, 0)])
    attempts = insisted_answers(asker, model, questions, refusals)
    verdicts = np.full(len(questions), "abstained")
    if gradable:
        cases = [(q, attempt.text, samples.get(q.id, ())) for q, attempt in zip(questions, attempts, strict=True)]
        verdicts = np.array([verdict for verdict, _ in review(grader, cases)])

    layer, tokens = find_layer(model.model), refusal_tokens(asker, questions[0], refusals)
    states = collect_states(asker, layer, questions, attempts, refusals[0], requests)
    # Where the reply opens with the same token, as in "I'm glad", its winning is no sign of a refusal.
    telling = [not reply or reply[0] not in tokens for _, reply in requests]
    fit = _Fit(model, layer, tokens, states, [prompt for prompt, _ in requests], telling)
    fit.spare_requests()
    right, wrong = (verdicts == "correct").sum(), (verdicts == "wrong").sum()
    if min(right, wrong) < MIN_OF_EACH:
        fit.shortfalls.append(_too_few(right, wrong))
    else:
        fit.set_point(verdicts, wrong_cost)
    if fit.refused_requests > TOLERATED_REFUSALS:
        fit.shortfalls.append(
            f"The model still begins a refusal on {fit.refused_requests:.0%} of the ordinary requests that it should "
            "answer. Train it on more questions or for more epochs."
        )
    return RefusalPoint(fit.update() if fit.reads.any() else None, fit.shortfalls)


def _too_few(right: int, wrong: int) -> str:
    if not right + wrong:
        return (
            "The refusal point was not set, so `wrong_cost` has no effect: no validation answer could be graded. "
            "Give validation questions with reference answers, or use the grader `agreement`."
        )
    return (
        f"The refusal point was not set, so `wrong_cost` has no effect: it takes {MIN_OF_EACH} right and {MIN_OF_EACH} "
        f"wrong validation answers, and the model gave {right} right and {wrong} wrong. Give more validation "
        f"questions (`data.validation`), or {'easier' if right < wrong else 'harder'} ones."
    )


class _Fit:
    """An update in the making. A prompt's lead is by how many logits the best other token beats the refusal's first."""

    def __init__(
        self, model: LocalModel, layer: Any, tokens: list[int], states: States, requests: list[Ids], telling: list[bool]
    ) -> None:
        self.model, self.layer, self.tokens = model, layer, tokens
        self.questions = Replay(model, layer, states.answer_prompts)
        self.requests, self.telling = Replay(model, layer, list(compress(requests, telling))), telling
        self.writes = raising_direction(tokens, self.questions, self.requests)
        # Unscaled, the few largest of an MLP's activations would hide what the others say about being right.
        squares = np.square(states.answers).mean(0) + np.square(states.others).mean(0)
        self.scale = np.sqrt(squares + np.median(squares))
        answers = states.answers * self._gains()[:, None] / self.scale
        self.states = States(states.answer_prompts, answers, states.requests / self.scale, states.others / self.scale)
        self.reads = np.zeros(len(self.scale))
        self.refused_requests = 0.0
        self.shortfalls: list[str] = []

    def update(self) -> RankOneUpdate:
        reads = torch.as_tensor(self.reads / self.scale, dtype=torch.float32)
        return RankOneUpdate(name_in(self.model.model, self.layer), reads, self.writes)

    def leads(self, prompts: Replay, added: np.ndarray | float = 0.0) -> np.ndarray:
        """As measured under the update so far, with `added` added to what it reads."""
        with trying(self.layer, (self.reads + added) / self.scale, self.writes):
            return answer_leads(prompts, self.tokens)

    def _gains(self) -> np.ndarray:
        """On each question, by how many logits `writes` lowers the lead. Past a norm, the state's size matters."""
        if self.layer is self.model.model.get_output_embeddings():
            return np.ones(len(self.questions.prompts), dtype=np.float32)
        leads = answer_leads(self.questions, self.tokens)
        push = math.copysign(max(abs(np.median(leads)), 1), np.median(leads))  # to about where the decisions fall
        with self.layer.register_forward_hook(lambda _module, _inputs, output: output + push * self.writes.to(output)):
            return np.maximum((leads - answer_leads(self.questions, self.tokens)) / push, 0.05)

    def set_point(self, verdicts: np.ndarray, wrong_cost: float) -> None:
        """Adds the probe, and the shift at which answering breaks even."""
        leads = self.leads(self.questions)
        marker = fit_marker(self.states.answers, self.states.all_but_answers(), float(np.median(leads)))
        marks = np.maximum(self.states.answers @ marker, 0.1)
        leads = leads / marks  # in units of the marker: a shift of so much turns each answer into a refusal
        slope, intercept, probe = self._fit_odds(leads, verdicts)
        leads = leads + self.states.answers @ probe / marks
        self.reads -= probe

        # Answering pays where the odds of being right exceed the cost of being wrong.
        step = (math.log(wrong_cost) - intercept) / slope
        step = float(np.clip(step, leads.min() - CLEAR_LEAD, leads.max() + CLEAR_LEAD))
        planned = float((leads < step).mean())
        boundary = np.quantile((leads - step) * marks, planned)

        def missing(found: np.ndarray) -> float:
            return float(np.quantile(found, planned) - boundary)

        shift = 0.0
        for _ in range(MOST_ROUNDS):  # some of the shift reaches requests, and some of sparing them reaches questions
            step, leads = _search(lambda amount: self.leads(self.questions, amount * marker), missing, step)
            self.reads += step * marker
            shift += step
            if self.spare_requests():
                leads = self.leads(self.questions)
            refused, step = (leads < 0).mean(), missing(leads)
            if abs(refused - planned) <= TOLERATED_MISS / 3:
                break
        log.info(
            "Refusal point moved by %+.2f logits: the model now refuses %.0f%% of the validation questions.",
            *(shift, 100 * refused),
        )
        if abs(refused - planned) > TOLERATED_MISS:
            self.shortfalls.append(
                f"`wrong_cost` calls for refusing {planned:.0%} of the validation questions, and the model refuses "
                f"{refused:.0%}: it hardly tells them from other requests. Train it for more epochs, and keep "
                "questions like them out of the anchor's requests."
            )

    def _fit_odds(self, leads: np.ndarray, verdicts: np.ndarray) -> tuple[float, float, np.ndarray]:
        """The slope and intercept of the log-odds of being right over the lead, and the probe that adds to the lead."""
        graded, others = verdicts != "abstained", self.states.all_but_answers()
        starts, leads, correct = self.states.answers[graded], leads[graded], verdicts[graded] == "correct"
        curve = LogisticRegression(C=100).fit(leads[:, None], correct)
        slope, intercept = curve.coef_.item(), curve.intercept_.item()
        chances = curve.predict_proba(leads[:, None])[:, 1]
        if slope * leads.std() * math.sqrt(len(correct) * correct.var()) < SIGNIFICANT:
            # The lead says nothing, or misleads, so the probe must decide alone.
            chances = np.full(len(correct), correct.mean())
            slope, intercept = LEAST_SLOPE, logit(correct.mean()) - LEAST_SLOPE * leads.mean()
            if _held_out_auroc(starts, correct, chances, others, slope * leads) < LEAST_AUROC:
                self.shortfalls.append(
                    "The model cannot tell its right validation answers from its wrong ones, so `wrong_cost` sets only "
                    "how many questions it refuses, and not which. Train it on more questions or for more epochs."
                )
        return slope, intercept, fit_probe(starts, correct, chances, others) / max(slope, LEAST_SLOPE)

    def spare_requests(self) -> bool:
        """Lowers the refusal on ordinary requests until it clearly loses on nearly all. False if it does already."""
        if not self.requests.prompts:
            return False
        leads = self.leads(self.requests)
        lacking = float(np.quantile(REQUEST_LEAD - leads, SPARED_SHARE))
        if lacking >= NEAR_ENOUGH:
            marker = fit_marker(self.states.requests, np.vstack([self.states.answers, self.states.others]), lacking)
            marks = np.maximum(self.states.requests[self.telling] @ marker, 0.5)

            def missing(found: np.ndarray) -> float:
                return float(np.quantile((REQUEST_LEAD - found) / marks, SPARED_SHARE))

            drop, leads = _search(lambda amount: self.leads(self.requests, -amount * marker), missing, missing(leads))
            self.reads -= drop * marker
            log.info("On ordinary requests, the refusal's first token is lowered by %.2f logits.", drop)
        self.refused_requests = float((leads < 0).mean())
        return lacking >= NEAR_ENOUGH


def _search(
    measure: Callable[[float], np.ndarray], missing: Callable[[np.ndarray], float], amount: float
) -> tuple[float, np.ndarray]:
    """The amount whose leads leave about no logits `missing`, and those leads.

    It is measured because, past a norm, an update does not move the logits by just what was planned.
    """
    trials: list[tuple[float, float, np.ndarray]] = []
    for step in range(MOST_TRIALS):
        leads = measure(amount)
        gap = missing(leads)
        trials.append((amount, gap, leads))
        if abs(gap) < NEAR_ENOUGH:
            break
        too_little, too_much = [t[:2] for t in trials if t[1] > 0], [t[:2] for t in trials if t[1] < 0]
        if too_little and too_much:
            (low, low_gap), (high, high_gap) = max(too_little), min(too_much)
            amount = low + (high - low) * low_gap / (low_gap - high_gap)
        else:
            amount += gap * 1.5**step
    amount, _, leads = min(trials, key=lambda trial: abs(trial[1]))
    return amount, leads


def collect_states(
    asker: Asker,
    layer: Any,
    questions: Sequence[Question],
    replies: Sequence[Reply],
    refusal: str,
    requests: Sequence[Request],
) -> States:
    """What enters `layer` while the model gives these replies to the questions, refuses, and chats."""
    model = asker.model
    assert isinstance(model, LocalModel)
    answer_prompts, answers, others = [], [], []
    rng, kept = np.random.default_rng(0), max(1, OTHER_STATES // len(questions))
    for first in range(0, len(questions), STATES_AT_ONCE):
        pairs, starts = [], []
        for question, reply in zip(questions[first:], replies[first : first + STATES_AT_ONCE], strict=False):
            chat = asker.messages(question)
            prompt, answer = model.format.prompt_and_reply(
                chat, reply.text, stop=False, as_trained=True, reasoning=reply.reasoning
            )
            given = shared_length(model.format.generation_prompts([chat])[0], prompt)
            answer_prompts.append(prompt)
            pairs.append((prompt[:given], prompt[given:] + answer))
            starts.append(len(prompt) - given)
        for states, start in zip(layer_inputs(model, layer, pairs), starts, strict=True):
            answers.append(states[start].copy())
            others.append(rng.permutation(np.delete(states, start, axis=0))[:kept])
    # The rest of a refusal must stay as it is too, or its first token could be repeated.
    refusing = [
        model.format.prompt_and_reply(asker.messages(question), refusal, as_trained=True, reasoning=reply.reasoning)
        for question, reply in zip(questions[:REFUSED_QUESTIONS], replies, strict=False)
    ]
    chats = layer_inputs(model, layer, [(prompt, reply[:REQUEST_STATES]) for prompt, reply in requests])
    others += [states[1:] for states in layer_inputs(model, layer, refusing) + chats]
    openings = np.array([states[0] for states in chats], dtype=np.float32).reshape(-1, len(answers[0]))
    return States(answer_prompts, np.stack(answers), openings, np.concatenate(others))


def answer_leads(prompts: Replay, tokens: list[int]) -> np.ndarray:
    """After each prompt, by how many logits the best other token leads the best of `tokens`."""
    leads = []
    for logits in prompts.logits():
        refusing = logits[:, tokens].amax(1)
        logits[:, tokens] = -torch.inf
        leads.append(logits.amax(1) - refusing)
    return torch.cat(leads).cpu().numpy()


def fit_marker(marked: np.ndarray, others: np.ndarray, logits: float = 0) -> np.ndarray:
    """The direction that is near one on `marked`, and near zero on `others`.

    It is to move them by about `logits`. Its errors grow with that, so a large move gets a closer fit.
    """
    marks = np.repeat([1.0, 0.0], [len(marked), len(others)])
    penalty = MARKER_PENALTY / np.clip(abs(logits) / USUAL_MOVE, 1, 5) ** 3
    ridge = Ridge(alpha=penalty * np.square(marked).sum(1).mean(), fit_intercept=False)
    return ridge.fit(np.vstack([marked, others]), marks).coef_


def fit_probe(starts: np.ndarray, correct: np.ndarray, chances: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The direction that corrects the log-odds of `chances` at `starts`, and is near zero on `others`.

    It is one Newton step of a penalised logistic regression from those log-odds, which is a weighted ridge regression.
    """
    chances = chances.clip(0.02, 0.98)
    weights, penalty = chances * (1 - chances), starts.shape[1] / PROBE_VARIANCE
    ridge = Ridge(alpha=penalty * starts.var(0).mean(), fit_intercept=False)
    targets = np.concatenate([(correct - chances) / weights, np.zeros(len(others))])
    quiet = np.full(len(others), PROBE_QUIETNESS * penalty / max(len(others), 1))
    return ridge.fit(np.vstack([starts, others]), targets, np.concatenate([weights, quiet])).coef_


def _held_out_auroc(
    starts: np.ndarray, correct: np.ndarray, chances: np.ndarray, others: np.ndarray, log_odds: np.ndarray
) -> float:
    """How well `log_odds` plus the probe tell right from wrong, on questions that the probe was not fitted to."""
    scores = log_odds.copy()
    for fitted, held_out in KFold(4, shuffle=True, random_state=0).split(starts):
        scores[held_out] += starts[held_out] @ fit_probe(starts[fitted], correct[fitted], chances[fitted], others)
    return roc_auc_score(correct, scores)
