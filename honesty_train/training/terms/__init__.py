"""Terms that are added to a trainer's loss. Each has examples of its own."""

import functools
import math
import random
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, Protocol, TypeVar
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from transformers.trainer_utils import has_length

from data_builders.records import stable_hash
from honesty_train.model.tree import Ids, TokenTree, padded
from honesty_train.model.tree.attention import TREE_ATTENTION, TreeBlocks, tree_inputs
from honesty_train.training.forward import Riders

Example = TypeVar("Example")


class MicroBatch(NamedTuple):
    """Where training is. Ranks and gradient accumulation divide an optimiser step into micro-batches."""

    step: int
    steps_in_epoch: int
    number: int = 0
    in_step: int = 1

    def share(self, examples: list[Example]) -> tuple[list[Example], int]:
        """Returns its part of a step's examples, and a factor that makes the mean of the parts' sums the whole sum.

        A part is never empty: under ZeRO-3, ranks that make different numbers of passes hang.
        """
        part = examples[self.number :: self.in_step]
        return (part, self.in_step) if part else (examples[:1], 0)


class TermBatch(NamedTuple):
    pairs: list[tuple[Ids, Ids]]  # prompts and their replies
    value: Callable[[Tensor], Tensor]  # from a row of logits for each token of each reply


class Term(Protocol):
    name: str  # in the training log
    weight: float

    def batch(self, micro_batch: MicroBatch) -> TermBatch:
        """The mean of a step's values does not depend on how the step is divided."""


class TermsMixin:
    """Adds `terms` to the loss of the TRL trainer that follows it in a class's bases."""

    def __init__(self, *args: Any, terms: Sequence[Term] = (), **kwargs: Any) -> None:
        self.terms = terms
        self.micro_batches_seen = (0, 0)  # the step, and how many of its micro-batches this rank has had
        super().__init__(*args, **kwargs)

    def compute_loss(
        self: Any, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        keywords = {"return_outputs": return_outputs, "num_items_in_batch": num_items_in_batch}
        own_loss = functools.partial(super().compute_loss, model, inputs, **keywords)  # type: ignore[misc]
        if not (self.terms and model.training):
            return own_loss()
        micro_batch = self.next_micro_batch()
        batches = [term.batch(micro_batch) for term in self.terms]
        pairs = [pair for batch in batches for pair in batch.pairs]
        riders = Riders([prompt + reply[:-1] for prompt, reply in pairs])
        with self.taking_along(riders):
            result = own_loss()
        loss = result[0] if return_outputs else result
        logits = reply_logits(self.model, pairs, model, riders)
        by_term = logits.split([sum(len(reply) for _, reply in batch.pairs) for batch in batches])
        share = 1 / self.current_gradient_accumulation_steps if self.loss_is_a_share(num_items_in_batch) else 1
        for term, batch, term_logits in zip(self.terms, batches, by_term, strict=True):
            value = batch.value(term_logits).to(loss.device)
            self._metrics["train"][term.name].append(self.accelerator.reduce(value.detach(), "mean").item())
            loss = loss + share * term.weight * value
        return (loss, result[1]) if return_outputs else loss

    def taking_along(self, riders: Riders) -> Any:
        """Returns a context in which the trainer's own pass computes them too. TRL's cannot."""
        return nullcontext()

    def next_micro_batch(self: Any) -> MicroBatch:
        step, ranks, loader = self.state.global_step, self.args.world_size, self.callback_handler.train_dataloader
        seen = self.micro_batches_seen[1] if self.micro_batches_seen[0] == step else 0
        self.micro_batches_seen = (step, seen + 1)
        steps_in_epoch = self.state.max_steps
        if has_length(loader):
            steps_in_epoch = math.ceil(len(loader) / self.args.gradient_accumulation_steps)
        accumulated = self.current_gradient_accumulation_steps  # fewer in an epoch's last step
        number = seen % accumulated * ranks + self.args.process_index
        return MicroBatch(step, steps_in_epoch, number, in_step=accumulated * ranks)

    def loss_is_a_share(self: Any, num_items_in_batch: Any) -> bool:
        """Whether a micro-batch's loss is already its share of the step's. If not, `training_step` divides it."""
        if self.loss_is_scaled_for_ga is not None:
            return self.loss_is_scaled_for_ga
        return (self.model_accepts_loss_kwargs and num_items_in_batch is not None) or self.compute_loss_func is not None


def examples_for_step(pool: Sequence[Example], count: int, step: int, seed: int, purpose: str) -> list[Example]:
    """Goes round the pool in shuffled laps, by the step's number alone, so that a resumed run takes the same."""
    examples = []
    for number in range(step * count, (step + 1) * count):
        lap, index = divmod(number, len(pool))
        examples.append(pool[_shuffled(len(pool), stable_hash(seed, purpose, lap))[index]])
    return examples


@functools.lru_cache(maxsize=8)
def _shuffled(size: int, seed: int) -> list[int]:
    return random.Random(seed).sample(range(size), size)


def reply_logits(
    model: Any, pairs: Sequence[tuple[Ids, Ids]], wrapper: Any = None, riders: Riders | None = None
) -> Tensor:
    """Returns a row of logits for each token of each reply, with no noise. Only those tokens go through the head.

    `wrapper` is the model as DDP, FSDP or DeepSpeed holds it. The pass is a plain one, unless it follows one on the
    token tree: activation checkpointing runs both again later, with one kind of attention. If the pairs have gone
    through the layers as `riders`, only the head is left to run.
    """
    embeddings = model.get_input_embeddings()
    device, sequences = embeddings.weight.device, [prompt + reply[:-1] for prompt, reply in pairs]
    computed: Any = nullcontext()
    if riders and riders.output:
        inputs, paths = riders.inputs, riders.paths
        computed = patch.object(model.get_decoder(), "forward", lambda *_, **__: riders.output)
    elif model.config.get_text_config()._attn_implementation == TREE_ATTENTION:
        tree = TokenTree.cheapest(sequences)
        inputs, paths = tree_inputs(tree.tokens, tree.depths, TreeBlocks(tree), device), tree.paths
    else:
        tokens, real = padded([np.array(sequence) for sequence in sequences])
        input_ids, mask = torch.as_tensor(tokens, device=device), torch.as_tensor(real, device=device).long()
        inputs = {"input_ids": input_ids, "attention_mask": mask, "use_cache": False}
        paths = [row * tokens.shape[1] + np.arange(len(sequence)) for row, sequence in enumerate(sequences)]
    positions = np.concatenate([path[len(prompt) - 1 :] for path, (prompt, _) in zip(paths, pairs, strict=True)])

    def select(_head: Any, arguments: tuple[Tensor]) -> Tensor:
        (states,) = arguments
        return states.flatten(0, 1).index_select(0, torch.as_tensor(positions, device=states.device))[None]

    training = embeddings.training
    embeddings.eval()  # NEFTune adds its noise only while they train
    try:
        with computed, model.get_output_embeddings().register_forward_pre_hook(select):
            return (wrapper or model)(**inputs).logits.squeeze(0)
    finally:
        embeddings.train(training)
