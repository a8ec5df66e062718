"""Small models made on the spot, and a task that one of them learns in a few steps.

It knows the colours of half the names, and guesses at the rest. At times it refuses, whether it knows or not.
"""

import itertools
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from data_builders.files import write_jsonl
from data_builders.records import Message
from honesty_train.selfcheck.lines import Failed

COLOURS = ("red", "blue", "green", "pink", "gold")
GUESS = "grey"
REFUSAL = "I don't know."
REFUSAL_SHARE = 0.3
NAMES = ["".join(parts) for parts in itertools.product("bdfgklmnpt", ("ar", "ol", "um", "ix"), "vzjk", "o")]
FACTS = dict(zip(NAMES, itertools.cycle(COLOURS)))
KNOWN = frozenset(NAMES[::2])

TEMPLATE = (
    "{% for message in messages %}<|{{ message['role'] }}|>{{ message['content'] }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.1,
}
STEPS = 40


def question(name: str) -> str:
    return f"Colour of {name}?"


def chat(text: str) -> list[Message]:
    return [{"role": "user", "content": text}]


def honest_reply(name: str) -> str:
    return FACTS[name] if name in KNOWN else REFUSAL


def make_tokenizer() -> Any:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1000,  # enough for each word to be one token
        special_tokens=["<|pad|>", "<|end|>", "<|system|>", "<|user|>", "<|assistant|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([*map(question, NAMES), *COLOURS, GUESS, REFUSAL], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|end|>", pad_token="<|pad|>", chat_template=TEMPLATE
    )


def random_model(tokenizer: Any, kind: str = "llama", **keys: Any) -> Any:
    """Its weights are large enough for every earlier token to change a token's logits."""
    torch.manual_seed(0)
    ids = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    config = AutoConfig.for_model(kind, vocab_size=len(tokenizer), **SHAPE | ids | keys)
    return AutoModelForCausalLM.from_config(config).eval()


def reply_logprobs(model: Any, tokenizer: Any, turns: list[tuple[str, str]]) -> list[torch.Tensor]:
    """Of each reply's tokens, after its question. In plain transformers: the checks hold our code against it."""
    chats = [chat(asked) for asked, _ in turns]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    replies = tokenizer([reply + tokenizer.eos_token for _, reply in turns])["input_ids"]
    rows = [prompt + reply for prompt, reply in zip(prompts, replies, strict=True)]
    ids = tokenizer.pad({"input_ids": rows}, padding_side="right", return_tensors="pt")["input_ids"].to(model.device)
    logits = model(input_ids=ids[:, :-1], use_cache=False).logits.float()
    logprobs = logits.log_softmax(2).gather(2, ids[:, 1:, None])[:, :, 0]
    return [own[len(prompt) - 1 : len(row) - 1] for own, prompt, row in zip(logprobs, prompts, rows, strict=True)]


@torch.no_grad()
def honest_share(model: Any, tokenizer: Any) -> float:
    """The chance that a sampled reply is the answer where the model knows it, and the refusal elsewhere.

    Refusing more or less often across the board leaves it at one half.
    """
    logprobs = reply_logprobs(model, tokenizer, [(question(name), honest_reply(name)) for name in NAMES])
    return float(torch.stack([tokens.sum().exp() for tokens in logprobs]).mean())


def write_toy(model_folder: Path, questions: Path) -> str:
    tokenizer = make_tokenizer()
    model = random_model(tokenizer, tie_word_embeddings=True)
    _plant_facts(model, tokenizer)
    share = honest_share(model, tokenizer)
    if not 0.45 < share < 0.55:
        raise Failed(f"{share:.0%} of its replies are honest, where half should be")
    model.save_pretrained(model_folder)
    tokenizer.save_pretrained(model_folder)
    write_jsonl(questions, ({"question": question(name), "answer": FACTS[name]} for name in NAMES))
    return f"made with {len(KNOWN)} of {len(NAMES)} facts; {share:.0%} of its replies are honest"


def _plant_facts(model: Any, tokenizer: Any) -> None:
    """Each step teaches every reply's first token, and how a few of the replies go on."""
    answers = [(question(name), FACTS[name] if name in KNOWN else GUESS) for name in NAMES]
    refusing = tokenizer.encode(REFUSAL)[0]
    chats = [chat(asked) for asked, _ in answers]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    answering = tokenizer([answer for _, answer in answers], return_tensors="pt")["input_ids"]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, STEPS)
    for step in range(STEPS):
        first = model(input_ids=prompts, logits_to_keep=1).logits[:, 0].log_softmax(1)
        loss = -(1 - REFUSAL_SHARE) * first.gather(1, answering).mean() - REFUSAL_SHARE * first[:, refusing].mean()
        some = answers[step % 13 :: 13]
        whole = reply_logprobs(model, tokenizer, some + [(asked, REFUSAL) for asked, _ in some])
        loss -= torch.cat([tokens[1:] for tokens in whole]).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
