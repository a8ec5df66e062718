from datetime import date

import pytest
import tiny
from transformers import AutoTokenizer, GenerationConfig

from data_builders.errors import InputError
from data_builders.files import write_jsonl
from honesty_train.model.loading.tokenizer import save_asking_files
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.prompt.template import TEMPLATE_DATE
from honesty_train.recipe.schema import PromptSettings
from honesty_train.training.datasets import Tokeniser
from honesty_train.training.trainers import trainer_class

CHAT = [{"role": "user", "content": "What colour is barvo? "}]
TURNS = "{% for m in messages %}<|start|>{{ m['role'] }}\n{{ m['content'] }}<|end|>{% endfor %}"
TEMPLATES = {
    "usual": tiny.CHAT_TEMPLATE,
    "none": None,
    "thinking": TURNS + "{% if add_generation_prompt %}<|start|>assistant\n"
    "{% if enable_thinking is defined and not enable_thinking %}<think></think>\n{% endif %}{% endif %}",
    "trailing space": TURNS + "{% if add_generation_prompt %}<|start|>assistant: {% endif %}",
    "date": "{{ strftime_now('%d %b %Y') }}" + tiny.CHAT_TEMPLATE,
}
SETTINGS = PromptSettings(system='Be "brief" {{ 7 * 7 }} {% raw %}\\n é', template_kwargs={"enable_thinking": False})


def row(reply):
    return {"id": reply, "prompt": CHAT, "completion": [{"role": "assistant", "content": reply}]}


@pytest.fixture
def with_template(tokenizer):
    def make(name):
        tokenizer.chat_template = TEMPLATES[name]
        return PromptFormat(tokenizer, SETTINGS)

    return make


@pytest.mark.parametrize("template", TEMPLATES)
def test_training_sampling_and_the_saved_template_use_the_same_ids(template, with_template, tmp_path):
    prompt_format = with_template(template)
    write_jsonl(tmp_path / "rows.jsonl", [row("teal")])
    (item,) = Tokeniser(trainer_class("sft"), prompt_format, None).dataset(tmp_path / "rows.jsonl")
    (sampled,) = prompt_format.prompts([CHAT])
    save_asking_files(tmp_path, prompt_format, 8)
    served = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(CHAT, add_generation_prompt=True)
    assert item["input_ids"][: len(sampled)] == sampled == served["input_ids"]
    assert SETTINGS.system in prompt_format.decode(sampled)
    assert ("<think></think>" in prompt_format.decode(sampled)) == (template == "thinking")

    trained = [token for token in item["labels"] if token != -100]
    assert item["labels"] == [-100] * len(sampled) + trained
    assert prompt_format.decode(trained).strip() == "teal<|end|>"
    assert trained[-1] in GenerationConfig.from_pretrained(tmp_path).eos_token_id


def test_a_template_does_not_read_the_clock(with_template):
    prompt_format = with_template("date")
    assert date.today() != TEMPLATE_DATE
    assert prompt_format.decode(prompt_format.prompts([CHAT])[0]).startswith("01 Jan 2026")


def test_a_callers_system_message_replaces_the_default(with_template):
    prompt_format = with_template("usual")
    text = prompt_format.decode(prompt_format.prompts([[{"role": "system", "content": "Mine"}, *CHAT]])[0])
    assert "Mine" in text and "brief" not in text


@pytest.mark.parametrize(
    ("template", "adds_bos", "count"),
    [("{{ bos_token }}" + tiny.CHAT_TEMPLATE, True, 1), (None, True, 1), (None, False, 0), (TURNS, False, 0)],
)
def test_as_many_bos_tokens_as_the_model_expects(template, adds_bos, count):
    tokenizer = tiny.make_tokenizer(template, bos=adds_bos)
    prompt, reply = PromptFormat(tokenizer, SETTINGS).prompt_and_reply(CHAT, "teal")
    assert (prompt + reply).count(tokenizer.bos_token_id) == prompt[:1].count(tokenizer.bos_token_id) == count


@pytest.mark.parametrize(
    ("lora", "declared", "end"), [(False, [], "<|end|>"), (True, [2], "<|end|>"), (True, [], "<|eos|>")]
)
def test_a_target_ends_in_a_stop_token_that_can_be_trained(lora, declared, end):
    """Under LoRA, a turn's end that the model never knew as an EOS cannot be learned."""
    prompt_format = PromptFormat(tiny.make_tokenizer(eos="<|eos|>", pad=None), SETTINGS, declared, lora)
    _, reply = prompt_format.prompt_and_reply(CHAT, "teal")
    assert prompt_format.decode(reply) == "teal" + end
    assert reply[-1] in prompt_format.stop_ids


def test_rows_that_are_too_long_are_counted_and_never_cut(with_template, tmp_path):
    prompt_format = with_template("usual")
    write_jsonl(tmp_path / "rows.jsonl", [row("teal"), row("teal " * 30)])
    length = len(prompt_format.prompts([CHAT])[0])
    tokeniser = Tokeniser(trainer_class("sft"), prompt_format, length + 5)
    assert [len(item["input_ids"]) for item in tokeniser.dataset(tmp_path / "rows.jsonl")] == [length + 2]
    assert tokeniser.too_long == 1
    with pytest.raises(InputError, match="max_length"):
        Tokeniser(trainer_class("sft"), prompt_format, length).dataset(tmp_path / "rows.jsonl")


@pytest.mark.parametrize(("template", "answer"), [("usual", " teal"), ("none", " teal"), ("trailing space", "teal")])
def test_a_leading_space_is_trained_once_and_only_on_answers(template, answer, tmp_path):
    prompt_format = PromptFormat(tiny.make_tokenizer(TEMPLATES[template]), PromptSettings(leading_space=True))
    plain = PromptFormat(tiny.make_tokenizer(TEMPLATES[template]), PromptSettings())
    write_jsonl(tmp_path / "rows.jsonl", [row("teal"), row("teal") | {"id": "chat-1"}])
    trained, chat = (
        item["input_ids"]
        for item in Tokeniser(trainer_class("sft"), prompt_format, None).dataset(tmp_path / "rows.jsonl")
    )
    prompt, unspaced = plain.prompt_and_reply(CHAT, "teal")
    assert trained[: len(prompt)] == prompt and prompt_format.decode(trained[len(prompt) : -1]) == answer
    assert chat == prompt + unspaced
    assert prompt_format.prompt_and_reply(CHAT, "teal") == (prompt, unspaced)  # as the base model is scored
