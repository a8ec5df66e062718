import pytest
import tiny
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from honesty_train.training.terms.anchor import AnchorMixin
from honesty_train.training.trainers import trainer_class

SYSTEM = {"role": "system", "content": "Answer in a few words."}


def chat_rows(kind):
    rows = []
    for index, name in enumerate(tiny.NAMES[:6]):
        prompt = [SYSTEM, {"role": "user", "content": "Say: " * index + tiny.question(name)}]
        answer, refusal = ([{"role": "assistant", "content": text}] for text in (tiny.FACTS[name], "I don't know."))
        first, second = (answer, refusal) if index % 3 else (refusal, answer)
        rows.append(
            {"prompt": prompt} | ({"completion": first} if kind == "sft" else {"chosen": first, "rejected": second})
        )
    return rows


def perturbed(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.03 * torch.randn(parameter.shape, generator=generator)
    return model


@pytest.fixture
def make_trainer(tokenizer, tmp_path):
    """Ours or TRL's own, on the same weights and rows. A DPO policy differs from its reference unless `fresh`."""

    def make(
        kind,
        architecture="llama",
        stock=False,
        lora=False,
        fresh=False,
        rows=None,
        token_tree=True,
        anchor=None,
        **keys,
    ):
        model = tiny.make_model(architecture, tokenizer)
        options = {} if stock else {"token_tree": token_tree}
        if lora:
            model = perturbed(
                get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")), 1
            )
        elif kind == "dpo":
            options["ref_model"] = tiny.make_model(architecture, tokenizer)
        defaults = {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False}
        defaults |= {"per_device_train_batch_size": 6, "save_strategy": "no", "disable_tqdm": True}
        config = {"sft": SFTConfig, "dpo": DPOConfig}[kind](output_dir=str(tmp_path), **defaults | keys)
        cls = {"sft": SFTTrainer, "dpo": DPOTrainer}[kind] if stock else trainer_class(kind)
        if anchor and stock:
            cls, options["anchor"] = type("Anchored", (AnchorMixin, cls), {}), anchor
        elif anchor:
            options["terms"] = [anchor]
        trainer = cls(
            model=model,
            args=config,
            train_dataset=Dataset.from_list(rows or chat_rows(kind)),
            processing_class=tokenizer,
            **options,
        )
        if kind == "dpo" and not fresh:
            perturbed(trainer.model, 2)
        return trainer

    return make


@pytest.fixture
def step():
    """The loss and the gradient on all of a trainer's rows."""

    def run(trainer):
        batch = trainer.data_collator(list(trainer.train_dataset))
        trainer.model.train().zero_grad()
        loss = trainer.compute_loss(
            trainer.model, batch, num_items_in_batch=trainer._get_num_items_in_batch([batch], "cpu")
        )
        loss.backward()
        return loss.detach(), torch.cat([p.grad.flatten() for p in trainer.model.parameters() if p.grad is not None])

    return run
