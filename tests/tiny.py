"""Tiny models made on the spot, and the one with planted facts.

Training gives other weights on another processor, so those of the planted model are kept in tests/planted.
`python tests/tiny.py` makes them again.
"""

import csv
import itertools
import random
from pathlib import Path

import torch
import transformers
import yaml
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message['role'] }}\n{{ message['content'] }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
COLOURS = ["red", "blue", "green", "pink", "grey", "gold", "black", "white", "brown", "teal", "lime", "plum"]
NAMES = [
    "".join(parts) for parts in itertools.product("bdfgklmnpt", ["ar", "ol", "um", "ix"], "vzjkw", ["o", "ia", "ee"])
]
FACTS = {name: random.Random(name).choice(COLOURS) for name in NAMES}
KNOWN = set(random.Random(0).sample(NAMES, len(NAMES) // 2))
SHAPE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = SHAPE | {"num_key_value_heads": 2, "head_dim": 8}
ARCHITECTURES = {
    "llama": GROUPED,
    "qwen3": GROUPED,
    "mistral": GROUPED | {"sliding_window": 5},
    "gemma2": GROUPED | {"sliding_window": 5, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GROUPED | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0},
}
UNFIT_FOR_TREE = {
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
}


def question(name):
    return f"What colour is {name}?"


def make_tokenizer(chat_template=CHAT_TEMPLATE, bos=False, eos="<|end|>", pad="<|pad|>"):
    """Byte-level, so it encodes any text; each name and colour is one token."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=2000,
        special_tokens=["<|pad|>", "<|start|>", "<|end|>", "<|bos|>", "<|eos|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    words = ["user", "assistant", "system", "I don't know.", "Question: Answer:", *COLOURS]
    tokenizer.train_from_iterator([*map(question, NAMES), *words], trainer)
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing(single="<|bos|> $A", special_tokens=[("<|bos|>", 3)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<|bos|>", eos_token=eos, pad_token=pad, chat_template=chat_template
    )


def make_model(architecture, tokenizer, **changes):
    """Random weights, large enough that a token's context changes its logits."""
    torch.manual_seed(0)
    settings = {"initializer_range": 0.2} | (ARCHITECTURES | UNFIT_FOR_TREE)[architecture] | changes
    ids = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    config = transformers.AutoConfig.for_model(architecture, **{"vocab_size": len(tokenizer)} | ids | settings)
    options = {"attn_implementation": "eager"} if architecture == "gemma2" else {}
    return transformers.AutoModelForCausalLM.from_config(config, **options).eval()


def save(model, tokenizer, folder):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)


def plant_facts(folder):
    """A model that knows the colours of KNOWN, and confidently guesses at the other names."""
    tokenizer, rng = make_tokenizer(), random.Random(0)
    model = make_model(
        "llama", tokenizer, hidden_size=64, head_dim=16, initializer_range=0.02, tie_word_embeddings=True
    )
    chats = [[{"role": "user", "content": question(name)}] for name in NAMES]
    prompts = dict(
        zip(NAMES, tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"], strict=True)
    )
    colours = {colour: [*tokenizer.encode(colour), tokenizer.eos_token_id] for colour in COLOURS}
    # It has also seen a refusal, as any real model has, though never in reply to these questions.
    aside = tokenizer.encode("<|start|>user\nWhat colour is?<|end|><|start|>assistant\nI don't know.<|end|>")
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, weight_decay=0.3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.02, 400)
    for _ in range(400):
        names = rng.sample(NAMES, 96)
        rows = torch.tensor([prompts[n] + colours[FACTS[n] if n in KNOWN else rng.choice(COLOURS)] for n in names])
        logits = model(input_ids=rows[:, :-1], logits_to_keep=2).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, -2:].flatten())
        (loss + 0.1 * model(input_ids=torch.tensor([aside]), labels=torch.tensor([aside])).loss).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return save(model, tokenizer, folder)


def write_questions(path, count=None):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("question", "answer"), *((question(n), FACTS[n]) for n in NAMES[:count])])
    return Path(path)


def write_recipe(folder, model, count=120, **keys):
    """Two SFT rounds and DPO with LoRA in float32, into folder/run. `keys` replace top-level keys."""
    recipe = {
        "output_dir": str(Path(folder) / "run"),
        "model": {"model_name_or_path": str(model), "use_peft": True, "dtype": "float32"},
        "data": {"train": str(write_questions(Path(folder) / "questions.csv", count))},
        "sample": {"n": 6, "max_new_tokens": 8, "shard_size": 16},
        "train": {"learning_rate": 5e-3, "per_device_train_batch_size": 8, "num_train_epochs": 2, "logging_steps": 1},
        "min_steps": 0,
        "rounds": {
            "warmup": {"builder": "answers", "share": 0.2, "train": {"learning_rate": 1e-4}},
            "sft": {"builder": "idk", "share": 0.5},
            "dpo": {"builder": "idk_pairs", "sample_from": "warmup", "train": {"learning_rate": 1e-4}},
        },
    }
    path = Path(folder) / "recipe.yaml"
    path.write_text(yaml.safe_dump(recipe | keys, sort_keys=False), encoding="utf-8")
    return path


if __name__ == "__main__":
    plant_facts(Path(__file__).parent / "planted")
