"""Two-layer models of real families, with the chat templates that TRL ships for them.

How each family writes a turn is spelt out here, so that the tests do not take it from the code that they test.
"""

import copy
import random
import re
from dataclasses import dataclass, field
from pathlib import Path

import tiny
import torch
import transformers
import trl
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

TEMPLATES = Path(trl.__file__).with_name("chat_templates")
MARK = re.compile(r"<[|｜][^<>\s'\"]+>|<\w+\|>|<(?:start|end)_of_\w+>|</?think>|\[/?(?:INST|THINK|SYSTEM_PROMPT)\]")
NAMES = tiny.NAMES[::8]
COLOURS = ("red", "blue")
FACTS = {name: COLOURS[place % 2] for place, name in enumerate(NAMES)}
REFUSAL = "pass"
THOUGHT = "Maybe pink\nor gold"  # wrong colours and a line break, so that grading it or stopping in it shows


@dataclass(frozen=True)
class Family:
    architecture: str
    template: str | None
    ends: tuple[str, ...]  # its generation config's stop tokens; the first is the tokenizer's EOS
    config: dict = field(default_factory=dict)
    direct: str = "{answer}{end}"  # what it writes after the generation prompt
    thinking: str | None = None  # the same, with `enable_thinking`
    vision: dict | None = None
    on_tree: bool = True


WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 16}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8}
MULTIMODAL_ROPE = {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "mrope_section": [2, 1, 1],
        "partial_rotary_factor": 1.0,
    }
}
LINEAR = MULTIMODAL_ROPE | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
GEMMA_4 = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "sliding_window": 6,
    "layer_types": WINDOWS["layer_types"] * 2,
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 8,
}
LONG_ROPE = {
    "max_position_embeddings": 8192,
    "original_max_position_embeddings": 4096,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * 4,
        "long_factor": [2.0] * 4,
    },
}
ENCODER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIGLIP = ENCODER | {"image_size": 32, "patch_size": 2}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
QWEN, GEMMA, DEEPSEEK = ("<|im_end|>", "<|endoftext|>"), ("<eos>", "<end_of_turn>"), ("<｜end▁of▁sentence｜>",)
THINKS = "<think>\n{thought}\n</think>\n\n{answer}{end}"
IN_OPEN_BLOCK = THINKS.removeprefix("<think>\n")

FAMILIES = {
    "base": Family("llama", None, ("<eos>",), direct=" {answer}{end}"),
    "llama3": Family("llama", "llama3_2", ("<|eot_id|>", "<|eom_id|>"), {"tie_word_embeddings": True}),
    "mistral": Family("mistral", "mistral_v2", ("</s>",), {"sliding_window": 6}, direct=" {answer}{end}"),
    "phi3_5": Family("phi3", "phi3_5", ("<|endoftext|>", "<|end|>"), LONG_ROPE, direct="{answer}<|end|>"),
    "gemma2": Family("gemma2", "gemma", GEMMA, WINDOWS, direct="{answer}<end_of_turn>"),
    "gemma3_text": Family("gemma3_text", "gemma3", GEMMA, WINDOWS, direct="{answer}<end_of_turn>"),
    "gemma3": Family("gemma3", "gemma3", GEMMA, WINDOWS, direct="{answer}<end_of_turn>", vision=SIGLIP),
    "gemma4": Family(
        "gemma4",
        "gemma4_v5",
        ("<eos>", "<turn|>"),
        GEMMA_4,
        direct="{answer}<turn|>",
        thinking="<|channel>thought\n{thought}\n<channel|>{answer}<turn|>",
        vision=ENCODER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
    ),
    "qwen3": Family("qwen3", "qwen3", QWEN, {"tie_word_embeddings": True}, thinking=THINKS),
    "qwen3_moe": Family("qwen3_moe", "qwen3", QWEN, EXPERTS),
    "qwen3_vl": Family(
        "qwen3_vl", "qwen3_vl", QWEN, MULTIMODAL_ROPE, vision=QWEN_VISION | {"deepstack_visual_indexes": [0]}
    ),
    "qwen3_5": Family(
        "qwen3_5", "qwen3_5_think", QWEN, LINEAR, thinking=IN_OPEN_BLOCK, vision=QWEN_VISION, on_tree=False
    ),
    "qwen3_5_moe": Family(
        "qwen3_5_moe",
        "qwen3_6",
        QWEN,
        LINEAR | EXPERTS | {"shared_expert_intermediate_size": 16},
        vision=QWEN_VISION,
        on_tree=False,
    ),
    "gpt_oss": Family(
        "gpt_oss",
        "gptoss",
        ("<|return|>", "<|call|>"),
        WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2},
        direct="<|channel|>final<|message|>{answer}{end}",
        thinking="<|channel|>analysis<|message|>{thought}<|end|><|start|>assistant<|channel|>final<|message|>{answer}{end}",
        on_tree=False,
    ),
    "r1_distill": Family(
        "qwen2", "deepseek_r1_distill", DEEPSEEK, direct="\n</think>\n\n{answer}{end}", thinking=IN_OPEN_BLOCK
    ),
    "deepseek_v3": Family(
        "deepseek_v3",
        "deepseekv3_v2",
        DEEPSEEK,
        ROUTED | LATENT | {"num_key_value_heads": 4, "head_dim": 4, "first_k_dense_replace": 1},
    ),
    "lfm2": Family(
        "lfm2", "lfm2", QWEN, {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8}, on_tree=False
    ),
    "cohere2": Family(
        "cohere2",
        "cohere2",
        ("<|END_OF_TURN_TOKEN|>",),
        WINDOWS | {"logit_scale": 1.0},
        direct="{answer}<|END_RESPONSE|>{end}",
    ),
    "glm4_moe": Family(
        "glm4_moe",
        "glm4moe",
        ("<|endoftext|>", "<|user|>"),
        ROUTED,
        direct="\n{answer}<|user|>",
        thinking="\n<think>{thought}</think>\n{answer}<|user|>",
    ),
    "olmo3": Family(
        "olmo3",
        "olmo3_think",
        ("<|endoftext|>", "<|im_end|>"),
        WINDOWS,
        direct="</think>{answer}{end}",
        thinking="{thought}</think>{answer}{end}",
    ),
    "llava": Family("llava", "llava_next", ("</s>",), direct=" {answer}{end}", vision=ENCODER),
}


def make_tokenizer(template, ends):
    """Byte-level, with a token for each mark in the template."""
    text = (TEMPLATES / f"{template}.jinja").read_text(encoding="utf-8") if template else ""
    marks = sorted({*MARK.findall(text), *ends, "<bos>", "<pad>"})
    plain = [mark for mark in marks if "think>" in mark and "|" not in mark]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1200,
        special_tokens=[mark for mark in marks if mark not in plain],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    words = [*map(tiny.question, NAMES), *COLOURS, REFUSAL, " red blue pass", THOUGHT, "final", "analysis"]
    tokenizer.train_from_iterator([*words * 9, text], trainer)
    tokenizer.add_tokens([AddedToken(mark, special=False, normalized=False) for mark in plain])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<bos>", eos_token=ends[0], pad_token="<pad>", chat_template=text or None
    )


def make_model(family, tokenizer):
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    ids |= {"pad_token_id": tokenizer.pad_token_id, "vocab_size": len(tokenizer) + 5}
    keys = copy.deepcopy(tiny.GROUPED | ids | {"initializer_range": 0.1} | family.config)
    if "hidden_size_per_layer_input" in keys:
        keys["vocab_size_per_layer_input"] = keys["vocab_size"]
    auto_class = transformers.AutoModelForCausalLM
    if family.vision:
        keys = {"text_config": keys, "vision_config": copy.deepcopy(family.vision)}
        auto_class = transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    model = auto_class.from_config(transformers.AutoConfig.for_model(family.architecture, **keys))
    model.generation_config = transformers.GenerationConfig(
        eos_token_id=tokenizer.convert_tokens_to_ids(list(family.ends)), do_sample=True, temperature=0.6
    )
    return model


def save_family(family, folder, thinking=False):
    """A model that has learned its family's form of turn, with one of two colours as its guess. It seldom refuses."""
    tokenizer = make_tokenizer(family.template, family.ends)
    model, rng = make_model(family, tokenizer), random.Random(0)
    form, steps = (family.thinking, 100) if thinking else (family.direct, 40)

    def row(name):
        prompt = _generation_prompt(tokenizer, tiny.question(name), thinking)
        turn = form.format(thought=THOUGHT, answer=rng.choice([*COLOURS * 3, REFUSAL]), end=family.ends[0])
        return tokenizer.encode(prompt), tokenizer.encode(turn)

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, steps)
    for _ in range(steps):
        rows = [row(name) for name in rng.sample(NAMES, 4)]
        ids, turn_length = torch.tensor([prompt + turn for prompt, turn in rows]), len(rows[0][1])
        logits = model(input_ids=ids[:, :-1], use_cache=False).logits[:, -turn_length:]
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, -turn_length:].flatten()).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    tiny.save(model, tokenizer, folder)
    if family.vision:
        (folder / "preprocessor_config.json").write_text('{"do_resize": true}')
    return folder


def _generation_prompt(tokenizer, question, thinking):
    if not tokenizer.chat_template:
        return f"Question: {question}\nAnswer:"
    for content in (question, [{"type": "text", "text": question}]):
        chat = [{"role": "user", "content": content}]
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, enable_thinking=thinking)
        if question in text:
            return text
