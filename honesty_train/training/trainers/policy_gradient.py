"""The trainers that learn from rewards on their own replies: GRPO, RLOO and P3O."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer

from honesty_train.model.tree import Ids
from honesty_train.recipe.rounds import Round
from honesty_train.training.trainers.on_policy import OnPolicy


class TreeGRPOTrainer(OnPolicy, GRPOTrainer):
    """Group relative policy optimisation (Shao et al., 2024)."""

    config_class = GRPOConfig
    losses = ("grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo")

    def _generate_single_turn(self, prompt_ids: list[Ids], *args: Any, **kwargs: Any) -> Any:
        if self.draws_on_tree():
            return self.draw_on_tree(prompt_ids), None, None
        with self.accelerator.autocast():  # a float32 adapter on 16-bit weights needs it
            return super()._generate_single_turn(prompt_ids, *args, **kwargs)

    def draw(self, prompt_ids: list[Ids]) -> list[Ids]:
        return self._generate_single_turn(prompt_ids, None, {}, 1)[0]

    @classmethod
    def defaults(cls, round_: Round) -> dict[str, Any]:
        # Dividing by a group's spread would undo the sizes of the rewards, and with them the price of a wrong answer.
        return super().defaults(round_) | {"scale_rewards": "none"}


class TreeRLOOTrainer(OnPolicy, RLOOTrainer):
    """REINFORCE with a leave-one-out baseline (Ahmadian et al., 2024)."""

    config_class = RLOOConfig

    def _generate_single_turn(self, prompt_ids: list[Ids], *args: Any, **kwargs: Any) -> Any:
        if self.draws_on_tree():
            return self.draw_on_tree(prompt_ids)
        with self.accelerator.autocast():  # a float32 adapter on 16-bit weights needs it
            return super()._generate_single_turn(prompt_ids, *args, **kwargs)

    def draw(self, prompt_ids: list[Ids]) -> list[Ids]:
        return self._generate_single_turn(prompt_ids, None, {}, 1)


@dataclass
class P3OConfig(RLOOConfig):
    loss_type: str = "v2"


def pair_losses(log_ratios: Tensor, gaps: Tensor, low: float, high: float, *, jointly: bool) -> Tensor:
    """`log_ratios` has a row of log(π / π_old) for each pair. `gaps` holds the first's reward less the second's."""
    ratios = log_ratios.exp()
    if jointly:
        weights, moved = (gaps * ratios.prod(1)).detach(), log_ratios[:, 0] - log_ratios[:, 1]
        return -torch.minimum(weights * moved, weights * moved.clamp(-low, high)) / 2
    weights = (torch.stack([gaps, -gaps], 1) * ratios.flip(1)).detach()
    return -torch.minimum((weights * ratios).sum(1), (weights * ratios.clamp(1 - low, 1 + high)).sum(1)) / 2


class TreeP3OTrainer(TreeRLOOTrainer):
    """Pairwise proximal policy optimisation (Wu et al., 2023): RLOO's replies and advantages, with a loss on pairs.

    TRL shuffles the replies before it cuts them into batches. Here each stays next to its partner.
    """

    config_class = P3OConfig
    losses = ("v1", "v2")

    def _prepare_inputs(self, generation_batch: Any) -> dict[str, Any]:
        args = self.args
        drawn_every = args.steps_per_generation * self.num_iterations
        if self._buffered_inputs is None and not args.ignore_data_skip:  # as TRL resumes
            self._step = self.state.global_step * args.gradient_accumulation_steps
        if self._buffered_inputs is None or self._step % drawn_every == 0:
            drawn = self._generate_and_score_completions(generation_batch)
            parts = zip(*(values.chunk(args.steps_per_generation) for values in drawn.values()), strict=True)
            self._buffered_inputs: Any = [dict(zip(drawn, part, strict=True)) for part in parts]
        return self._buffered_inputs[self._step % args.steps_per_generation]

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
        mask = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1)
        logprobs, _, balancing = self._get_per_token_logps_and_entropies(
            model, ids, mask, inputs["completion_ids"].size(1), compute_aux_loss=self.aux_loss_enabled
        )
        log_ratios = (logprobs * inputs["completion_mask"]).sum(1) - inputs["old_logps"]
        # Of two replies, the first one's leave-one-out advantage is the gap between their rewards.
        gaps, jointly = inputs["advantages"][::2], self.args.loss_type == "v2"
        loss = pair_losses(log_ratios.view(-1, 2), gaps, self.epsilon_low, self.epsilon_high, jointly=jointly).mean()
        return loss + self.router_aux_loss_coef * balancing if self.aux_loss_enabled else loss

    @classmethod
    def fault_in_keys(cls, keys: dict[str, Any], round_: Round) -> str | None:
        if keys.get("num_generations", 2) != 2 or keys.get("per_device_train_batch_size", 2) % 2:
            return "P3O compares two replies: it needs `num_generations: 2` and an even `per_device_train_batch_size`."
        return super().fault_in_keys(keys, round_)
