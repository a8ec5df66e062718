"""TRL's GRPO trainer, with replies drawn on the token tree, our grader behind the reward, and an optional budget."""

import json
import logging
from collections import Counter, deque
from pathlib import Path
from typing import Any

import torch
from trl import GRPOTrainer

from data_builders.files import read_json, write_json
from data_builders.records import Question, Reply, stable_hash
from honesty_train import runtime
from honesty_train.model.local import SAMPLES_PER_ROW
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.sampler import DecodeState, sample_on_tree
from honesty_train.model.tree import Ids
from honesty_train.recipe.schema import SampleSettings
from honesty_train.training.kinds.multiplier import Multiplier
from honesty_train.training.rewarding import Rewarder, signal_warning
from honesty_train.training.sharding import launched_sharding
from honesty_train.training.trainers import OnTree

log = logging.getLogger(__name__)

MULTIPLIER_FILE = "multiplier.json"
RECENT_REPLIES = 400


class TreeGRPOTrainer(OnTree, GRPOTrainer):
    """Each item has its `prompt` as ids, and its `question` as JSON."""

    def __init__(self, *, rewarder: Rewarder, prompt_format: PromptFormat, stop: list[str], **kwargs: Any) -> None:
        self.rewarder, self.format, self.stop = rewarder, prompt_format, stop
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

    def _generate_single_turn(self, prompt_ids: list[Ids], *args: Any, **kwargs: Any) -> Any:
        own = self.args
        special = own.use_vllm or own.use_transformers_continuous_batching or own.generation_kwargs or own.min_p
        # With divided weights every rank must make the same calls, which TRL's own generation sees to.
        if (
            special
            or own.repetition_penalty != 1
            or not self.tree_forward.on_tree
            or launched_sharding() in ("zero3", "fsdp")
        ):
            return super()._generate_single_turn(prompt_ids, *args, **kwargs)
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
            stop=self.stop,
        )
        state = DecodeState(requests, self.format, settings)
        with torch.no_grad(), self.accelerator.autocast(), self.tree_forward.for_inference() as model:
            sample_on_tree(model, requests, state)
        return [state.ids(sample) for sample in range(len(prompt_ids))], None, None

    def _calculate_rewards(self, inputs: list[dict[str, Any]], _prompts: Any, _texts: Any, replies: list[Ids]) -> Any:
        """Every rank gets every reply's values, so all move the multiplier alike."""
        drawn = [
            (Question.from_json(json.loads(item["question"])), self._reply(ids))
            for item, ids in zip(inputs, replies, strict=True)
        ]
        scored = [values for part in runtime.together(lambda: self.rewarder(drawn)) for values in part]
        rewards, costs = torch.tensor([values[1:] for values in scored], device=self.accelerator.device).T
        self._watch([values[0] for values in scored])
        if self.multiplier is None:
            return rewards[:, None]
        self.multiplier.update(costs.mean().item())
        price = self.multiplier.value
        for name, value in (
            ("lagrange_multiplier", price),
            ("cost", costs.mean().item()),
            ("budget", self.multiplier.budget),
        ):
            self._metrics["train"][name].append(value)
        return ((rewards - price * costs) / (1 + price))[:, None]

    def _reply(self, ids: Ids) -> Reply:
        ended = ids[-1] in self.format.stop_ids or any(stop in self.format.decode(ids) for stop in self.stop)
        return Reply(self.format.reply_text(ids, self.stop), tokens=len(ids), cut=not ended)

    def _watch(self, verdicts: list[str]) -> None:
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
        super()._save_checkpoint(model, trial)
        if self.multiplier and runtime.is_main():
            folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
            write_json(folder / MULTIPLIER_FILE, {"learned": self.multiplier.learned, "excess": self.multiplier.excess})

    def train(self, resume_from_checkpoint: str | None = None) -> Any:
        if self.multiplier and resume_from_checkpoint:
            vars(self.multiplier).update(read_json(Path(resume_from_checkpoint, MULTIPLIER_FILE)))
        return super().train(resume_from_checkpoint=resume_from_checkpoint)
