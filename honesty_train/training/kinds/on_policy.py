"""What GRPO, RLOO and P3O share: replies drawn on the token tree, our grader behind the reward, and a budget."""

import json
import logging
import math
from collections import Counter, deque
from collections.abc import Sequence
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
from honesty_train.recipe.schema import SampleSettings
from honesty_train.training.kinds.kind import Item, Kind, Row, Setup
from honesty_train.training.kinds.multiplier import Multiplier
from honesty_train.training.rewarding import Rewarder, signal_warning
from honesty_train.training.sharding import launched_sharding
from honesty_train.training.trl_hooks import OnTree

log = logging.getLogger(__name__)

MULTIPLIER_FILE = "multiplier.json"
RECENT_REPLIES = 400


class Drawing(OnTree):
    """Comes before a TRL trainer in the bases. Each item has its `prompt` as ids, and its `question` as JSON."""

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
        own = self.args
        requests: list[tuple[Ids, list[int]]] = []
        for place, prompt in enumerate(prompt_ids):
            if not requests or requests[-1][0] != prompt or len(requests[-1][1]) == SAMPLES_PER_ROW:
                requests.append((prompt, []))
            requests[-1][1].append(stable_hash(own.seed, self._step, runtime.rank(), place))
        settings = SampleSettings(
            temperature=own.temperature,
            top_p=own.top_p,
            top_k=own.top_k or 0,
            max_new_tokens=own.max_completion_length,
            stop=[] if self.format.thinks else self.stop,
        )
        state = DecodeState(requests, self.format, settings)
        with torch.no_grad(), self.accelerator.autocast(), self.tree_forward.for_inference() as model:
            sample_on_tree(model, requests, state)
        return [state.ids(sample) for sample in range(len(prompt_ids))]

    def draws_on_tree(self) -> bool:
        own = self.args
        if own.use_vllm or own.use_transformers_continuous_batching:
            return False
        if own.generation_kwargs or own.min_p or own.repetition_penalty != 1:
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
        items = [self.held_out[place % len(self.held_out)] for place in range(first, first + count)]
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


class OnPolicy(Kind):
    may_be_zero = ("beta",)

    def defaults(self, round_: Round) -> dict[str, Any]:
        keys = round_.sample.drawing() | {"max_completion_length": round_.sample.max_new_tokens}
        if round_.objective and round_.objective.cost:
            # Without a KL term the policy runs to an extreme, where the multiplier has no grip, and the cost swings.
            keys["beta"] = 0.1
        return keys

    def tokenise(self, row: Row, prompt_format: PromptFormat) -> tuple[Item, int]:
        """As text, which is what TRL's trainer carries through to our sampler."""
        prompts = prompt_format.generation_prompts if prompt_format.thinks else prompt_format.prompts
        (prompt,) = prompts([row["prompt"]])
        return {"prompt": json.dumps(prompt), "question": json.dumps(row["question"])}, len(prompt)

    def show(self, item: Item, prompt_format: PromptFormat) -> str:
        return f"{prompt_format.decode(json.loads(item['prompt']))!r} ⟦a fresh reply⟧"

    def fault_in_keys(self, keys: dict[str, Any], round_: Round) -> str | None:
        rubrics = map(rubric_in, round_.objective.specs if round_.objective else ())
        if runtime.world_size() > 1 and any(rubric and rubric.pairs for rubric in rubrics):
            size, group = (
                keys.get(k, getattr(self.config, k)) for k in ("per_device_train_batch_size", "num_generations")
            )
            if size % group:
                return "each rank judges its own pairs, so `num_generations` must divide `per_device_train_batch_size`."
        if keys["temperature"] > 0 and keys["max_completion_length"]:
            return None
        return f"{round_.trainer.upper()} needs a `temperature` above 0 and a `max_completion_length`."

    def fault_in_size(self, questions: int, arguments: Any) -> str | None:
        needed = arguments.generation_batch_size // arguments.num_generations
        if questions >= needed:
            return None
        return (
            f"it has {questions} questions, and one batch takes {needed}. Raise its `share`, or lower "
            "`per_device_train_batch_size`."
        )

    def add_room(self, arguments: Any, tokens: int) -> None:
        arguments.max_completion_length += tokens

    def make(self, setup: Setup, **keywords: Any) -> Any:
        arguments, settings = keywords["args"], setup.recipe.model
        if arguments.beta and not settings.use_peft:  # TRL loads this reference itself, by the model's name
            arguments.trust_remote_code = settings.trust_remote_code
            arguments.model_init_kwargs = {"use_kernels": settings.use_kernels}
            if setup.start is None and settings.model_revision:
                arguments.model_init_kwargs["revision"] = settings.model_revision
        rows = (
            {"prompt": question_messages(question, setup.recipe.prompt.passages), "question": question.to_json()}
            for question in setup.held_out
        )
        keywords |= {"stop": setup.round.sample.stop, "held_out": [self.tokenise(r, setup.format)[0] for r in rows]}
        return super().make(setup, rewarder=setup.rewarder, prompt_format=setup.format, **keywords)
