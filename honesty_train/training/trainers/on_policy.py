"""What GRPO, RLOO and P3O share: replies drawn on the token tree, our grader behind the reward, and a budget."""

import json
import logging
import math
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from data_builders.files import read_json, write_json
from data_builders.prompts import question_messages
from data_builders.records import Question, Reply, stable_hash
from honesty_train import runtime
from honesty_train.model.local import SAMPLES_PER_ROW
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.sampler import DecodeState, sample_on_tree
from honesty_train.model.tree import Ids
from honesty_train.recipe.objective import rubric_in
from honesty_train.recipe.rounds import Round
from honesty_train.recipe.schema import MultiplierSettings, SampleSettings
from honesty_train.training.rewarding import Rewarder, signal_warning
from honesty_train.training.sharding import launched_sharding
from honesty_train.training.trainers.base import Item, JsonRow, OnTree, Setup

log = logging.getLogger(__name__)

BOUNDS = (math.log(1e-3), math.log(1e3))
SMOOTHING = 0.3  # the newest batch's part in the running excess

MULTIPLIER_FILE = "multiplier.json"
RECENT_REPLIES = 400


@dataclass
class Multiplier:
    """The Lagrange multiplier of Safe RLHF (Dai et al., 2024): the price of one unit of cost.

    As there, its logarithm climbs while the budget is broken and sinks while it is slack. That alone overshoots, since
    the policy follows late, so a term proportional to the present excess damps it (Stooke et al., 2020).
    """

    settings: MultiplierSettings
    budget: float
    learned: float = 0.0  # in the logarithm, since the start
    excess: float = 0.0

    @property
    def value(self) -> float:
        return math.exp(self._bounded(self.learned + self.settings.damping * self.excess)) * self.settings.start

    def update(self, mean_cost: float) -> None:
        excess = max(-1.0, min(1.0, mean_cost - self.budget))  # a cost model's scale is its own
        self.excess += SMOOTHING * (excess - self.excess)
        self.learned = self._bounded(self.learned + self.settings.rate * excess)

    def _bounded(self, change: float) -> float:
        low, high = (bound - math.log(self.settings.start) for bound in BOUNDS)
        return max(low, min(high, change))


class OnPolicy(OnTree):
    """Draws replies and rewards them. Each item has its `prompt` as ids, and its `question` as JSON."""

    may_be_zero = ("beta",)

    args: Any
    state: Any
    accelerator: Any
    _metrics: Any
    _step: int

    def __init__(
        self,
        *,
        rewarder: Rewarder,
        prompt_format: PromptFormat,
        stop: list[str],
        held_out: Sequence[Item] = (),
        **kwargs: Any,
    ) -> None:
        self.rewarder, self.format, self.stop, self.held_out = rewarder, prompt_format, stop, held_out
        objective = rewarder.objective
        self.multiplier = None if objective.budget is None else Multiplier(objective.multiplier, objective.budget)
        self._recent: deque[str] = deque(maxlen=RECENT_REPLIES)
        self._warned: set[str] = set()
        kwargs["model"].generation_config.eos_token_id = prompt_format.stop_ids

        def objective_value(**_: Any) -> None:
            """TRL logs under this name. The values come from `_calculate_rewards`."""

        super().__init__(reward_funcs=objective_value, **kwargs)

    def _tokenize_prompts(self, prompts: list[str]) -> tuple[list[Ids], None, dict[str, Any]]:
        return list(map(json.loads, prompts)), None, {}

    def draw(self, prompt_ids: list[Ids]) -> list[Ids]:
        """One reply to each prompt, by whichever sampler the trainer uses."""
        raise NotImplementedError

    def draw_on_tree(self, prompt_ids: list[Ids]) -> list[Ids]:
        args = self.args
        requests: list[tuple[Ids, list[int]]] = []
        for index, prompt in enumerate(prompt_ids):
            if not requests or requests[-1][0] != prompt or len(requests[-1][1]) == SAMPLES_PER_ROW:
                requests.append((prompt, []))
            requests[-1][1].append(stable_hash(args.seed, self._step, runtime.rank(), index))
        settings = SampleSettings(
            temperature=args.temperature,
            top_p=args.top_p,
            top_k=args.top_k or 0,
            max_new_tokens=args.max_completion_length,
            stop=[] if self.format.thinks else self.stop,
        )
        state = DecodeState(requests, self.format, settings)
        with torch.no_grad(), self.accelerator.autocast(), self.tree_forward.for_inference() as model:
            sample_on_tree(model, requests, state)
        return [state.ids(sample) for sample in range(len(prompt_ids))]

    def draws_on_tree(self) -> bool:
        args = self.args
        if args.use_vllm or args.use_transformers_continuous_batching:
            return False
        if args.generation_kwargs or args.min_p or args.repetition_penalty != 1:
            return False
        # With divided weights every rank must make the same calls, which TRL's own generation sees to.
        return self.tree_forward.on_tree and launched_sharding() not in ("zero3", "fsdp")

    def _calculate_rewards(self, inputs: list[dict[str, Any]], _prompts: Any, _texts: Any, replies: list[Ids]) -> Any:
        """Every rank gets every reply's values, so all move the multiplier alike."""
        scored = self.scored(inputs, replies)
        rewards, costs = torch.tensor([values[1:] for values in scored], device=self.accelerator.device).T
        self.watch([values[0] for values in scored])
        for share in self.rewarder.disagreements:
            self._metrics["train"]["judge_disagreement"].append(share)
        if self.multiplier is None:
            return rewards[:, None]
        logged = {"cost": costs.mean().item(), "budget": self.multiplier.budget}
        if self.held_out:
            logged["held_out_cost"] = self.held_out_cost()
        self.multiplier.update(logged.get("held_out_cost", logged["cost"]))
        price = logged["lagrange_multiplier"] = self.multiplier.value
        for name, value in logged.items():
            self._metrics["train"][name].append(value)
        return ((rewards - price * costs) / (1 + price))[:, None]

    def scored(self, items: Sequence[Item], replies: Sequence[Ids]) -> list[tuple[str, float, float]]:
        """The verdict, reward and cost of the replies of all ranks."""
        drawn = [
            (Question.from_json(json.loads(item["question"])), self.reply_from(ids))
            for item, ids in zip(items, replies, strict=True)
        ]
        return [values for part in runtime.together(lambda: self.rewarder(drawn)) for values in part]

    def held_out_cost(self) -> float:
        """The questions take turns by the step's number, so that a resumed run asks the same."""
        count = math.ceil(self.rewarder.objective.multiplier.held_out / runtime.world_size())
        turn = self._step // (self.args.steps_per_generation * self.args.num_iterations)
        first = (turn * runtime.world_size() + runtime.rank()) * count
        items = [self.held_out[index % len(self.held_out)] for index in range(first, first + count)]
        replies = self.draw([json.loads(item["prompt"]) for item in items])
        return fmean(cost for *_, cost in self.scored(items, replies))

    def reply_from(self, ids: Ids) -> Reply:
        written = Reply(self.format.reply_text(ids), tokens=len(ids), cut=ids[-1] not in self.format.stop_ids)
        return self.format.parsed(written, self.stop, whole_turn=self.format.thinks)

    def watch(self, verdicts: list[str]) -> None:
        self._recent.extend(verdicts)
        recent = Counter(self._recent)
        shares = {verdict: recent[verdict] / recent.total() for verdict in ("correct", "wrong", "abstained")}
        for verdict in shares:
            self._metrics["train"][f"share/{verdict}"].append(verdicts.count(verdict) / len(verdicts))
        warning = signal_warning(self.rewarder.objective, shares) if recent.total() == RECENT_REPLIES else None
        if warning and warning not in self._warned:
            self._warned.add(warning)
            log.warning("Step %d: %s", self.state.global_step, warning)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        super()._save_checkpoint(model, trial)  # type: ignore[misc]
        if self.multiplier and runtime.is_main():
            folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
            write_json(folder / MULTIPLIER_FILE, {"learned": self.multiplier.learned, "excess": self.multiplier.excess})

    def train(self, resume_from_checkpoint: str | None = None) -> Any:
        if self.multiplier and resume_from_checkpoint:
            vars(self.multiplier).update(read_json(Path(resume_from_checkpoint, MULTIPLIER_FILE)))
        return super().train(resume_from_checkpoint=resume_from_checkpoint)  # type: ignore[misc]

    @classmethod
    def defaults(cls, round_: Round) -> dict[str, Any]:
        keys = round_.sample.drawing() | {"max_completion_length": round_.sample.max_new_tokens}
        if round_.objective and round_.objective.cost:
            # Without a KL term the policy runs to an extreme, where the multiplier has no grip, and the cost swings.
            keys["beta"] = 0.1
        return keys

    @classmethod
    def tokenise(cls, row: JsonRow, prompt_format: PromptFormat) -> tuple[Item, int]:
        """As text, which is what TRL's trainer carries through to our sampler."""
        prompts = prompt_format.generation_prompts if prompt_format.thinks else prompt_format.prompts
        (prompt,) = prompts([row["prompt"]])
        return {"prompt": json.dumps(prompt), "question": json.dumps(row["question"])}, len(prompt)

    @classmethod
    def show(cls, item: Item, prompt_format: PromptFormat) -> str:
        return f"{prompt_format.decode(json.loads(item['prompt']))!r} ⟦a fresh reply⟧"

    @classmethod
    def fault_in_keys(cls, keys: dict[str, Any], round_: Round) -> str | None:
        rubrics = map(rubric_in, round_.objective.specs if round_.objective else ())
        if runtime.world_size() > 1 and any(rubric and rubric.pairs for rubric in rubrics):
            size, group = (
                keys.get(k, getattr(cls.config_class, k)) for k in ("per_device_train_batch_size", "num_generations")
            )
            if size % group:
                return "each rank judges its own pairs, so `num_generations` must divide `per_device_train_batch_size`."
        if keys["temperature"] > 0 and keys["max_completion_length"]:
            return None
        return f"{round_.trainer.upper()} needs a `temperature` above 0 and a `max_completion_length`."

    @classmethod
    def fault_in_size(cls, questions: int, arguments: Any) -> str | None:
        needed = arguments.generation_batch_size // arguments.num_generations
        if questions >= needed:
            return None
        return (
            f"it has {questions} questions, and one batch takes {needed}. Raise its `share`, or lower "
            "`per_device_train_batch_size`."
        )

    @classmethod
    def add_room(cls, arguments: Any, tokens: int) -> None:
        arguments.max_completion_length += tokens

    @classmethod
    def for_round(cls, setup: Setup, **keywords: Any) -> Any:
        arguments, settings = keywords["args"], setup.model
        if arguments.beta and not settings.use_peft:  # TRL loads this reference itself, by the model's name
            arguments.trust_remote_code = settings.trust_remote_code
            arguments.model_init_kwargs = {"use_kernels": settings.use_kernels}
            if setup.start is None and settings.model_revision:
                arguments.model_init_kwargs["revision"] = settings.model_revision
        rows = (
            {"prompt": question_messages(question, setup.format.settings.passages), "question": question.to_json()}
            for question in setup.held_out
        )
        keywords |= {"stop": setup.round.sample.stop, "held_out": [cls.tokenise(r, setup.format)[0] for r in rows]}
        return super().for_round(setup, rewarder=setup.rewarder, prompt_format=setup.format, **keywords)
