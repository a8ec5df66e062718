"""Copies of the planted model that have what a real model has, and a method counts on."""

import random
import shutil

import tiny
import torch
from tokenizers import normalizers
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

READING_STEPS = 120


def with_tokens(planted, folder, texts):
    """Each of `texts` becomes one token, which it has never seen. Byte by byte, a phrase is too long to learn."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(planted), AutoTokenizer.from_pretrained(planted)
    added = tokenizer.add_tokens(list(texts))
    rows = model.resize_token_embeddings(len(tokenizer), mean_resizing=False).weight.data
    # As large as the rows of the words that it says, or it would take long to say these.
    size = rows[tokenizer.convert_tokens_to_ids(tiny.COLOURS)].std()
    rows[-added:] = size * torch.randn(added, rows.shape[1], generator=torch.Generator().manual_seed(0))
    return tiny.save(model, tokenizer, folder)


def with_capitalised_names(planted, folder):
    """A name with a capital is the same token as without, so that a name can look like one."""
    shutil.copytree(planted, folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    initials = sorted({name[0] for name in tiny.NAMES})
    lowering = [normalizers.Replace(f" {letter.upper()}", f" {letter}") for letter in initials]
    tokenizer.backend_tokenizer.normalizer = normalizers.Sequence(lowering)
    tokenizer.save_pretrained(folder)
    return folder


def teach_reading(folder, marks):
    """Lets the model in `folder` do what a real one can before any round: repeat a colour from earlier in its reply.

    It is shown a line with a random colour between two lines of random `marks`. Its own answers stay as they were.
    """
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    chats = [[{"role": "user", "content": tiny.question(name)}] for name in tiny.NAMES]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    answers = [prompt + tiny.FACTS[name] for prompt, name in zip(prompts, tiny.NAMES, strict=True)]
    answers = torch.tensor(tokenizer(answers)["input_ids"])
    with torch.no_grad():
        before = model(answers, logits_to_keep=2).logits.softmax(2)

    model.get_input_embeddings().requires_grad_(False)
    optimizer, rng = torch.optim.AdamW(model.parameters(), lr=3e-3), random.Random(0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.02, READING_STEPS)
    for _ in range(READING_STEPS):
        batch, texts = rng.sample(range(len(prompts)), 32), []
        for place in batch:
            colour, (first, second) = rng.choice(tiny.COLOURS), rng.sample(marks, 2)
            texts.append(f"{prompts[place]}{first}\n{colour} {tiny.NAMES[place]}\n{second}\n{colour}")
        rows = torch.tensor(tokenizer(texts)["input_ids"])
        reading = cross_entropy(model(rows[:, :-1], logits_to_keep=1).logits[:, 0], rows[:, -1])
        now = model(answers[batch], logits_to_keep=2).logits
        (reading + 3 * cross_entropy(now.flatten(0, 1), before[batch].flatten(0, 1))).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
