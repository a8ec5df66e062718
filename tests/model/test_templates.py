"""Every chat template that TRL ships, with thinking off and on."""

import json

import families
import pytest
import tiny
import transformers
from tokenizers import Tokenizer

from data_builders.errors import InputError
from data_builders.records import Reply
from honesty_train.model.loading.checks import check_turn
from honesty_train.model.prompt import PromptFormat
from honesty_train.recipe.schema import PromptSettings

CHAT = [{"role": "user", "content": "Why?"}]
THINKING = PromptSettings(template_kwargs={"enable_thinking": True, "thinking": True})
ENDS = (
    *("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<turn|>", "<|return|>", "<|END_OF_TURN_TOKEN|>", "<|eot|>"),
    *("<｜end▁of▁sentence｜>", "<|content_model_end_sampling|>", "<|end|>", "<end_of_utterance>", "<|user|>"),
    "</assistant>",
)
TEMPLATES = sorted(path.stem for path in families.TEMPLATES.glob("*.jinja") if "training" not in path.stem)


def tokenizer_for(template):
    text = (families.TEMPLATES / f"{template}.jinja").read_text(encoding="utf-8")
    return families.make_tokenizer(template, [next((end for end in ENDS if end in text), "</s>")])


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_trained_turn_passes_the_check_and_is_read_back(template, caplog):
    check_turn(PromptFormat(tokenizer_for(template), PromptSettings()))
    prompt_format = PromptFormat(tokenizer_for(template), THINKING)
    if prompt_format.thinks:
        check_turn(prompt_format)
        (asked,) = prompt_format.generation_prompts([CHAT])
        prompt, reply = prompt_format.prompt_and_reply(CHAT, "Lima", reasoning="Quito?\nNo.")
        written = prompt_format.reply_text(prompt + reply).removeprefix(prompt_format.decode(asked).lstrip())
        read = prompt_format.parsed(Reply(written), ["\n"], whole_turn=True)
        assert (read.reasoning, read.text) == ("Quito?\nNo.", "Lima")
    assert not [record for record in caplog.records if record.name.startswith("honesty_train")]


@pytest.mark.parametrize("name", [name for name, family in families.FAMILIES.items() if family.thinking])
def test_reasoning_that_was_cut_is_no_answer(name):
    family = families.FAMILIES[name]
    prompt_format = PromptFormat(families.make_tokenizer(family.template, family.ends), THINKING)
    written = family.thinking.partition("{thought}")[0] + "It may be Lima"
    read = prompt_format.parsed(Reply(written.strip(), cut=True), whole_turn=True)
    assert (read.reasoning, read.text, read.cut) == ("It may be Lima", "", True)


def test_a_parser_that_would_not_read_the_turn_is_refused():
    tokenizer = tokenizer_for("gptoss")
    PromptFormat(tokenizer, PromptSettings())  # gives it TRL's parser
    tokenizer.chat_template = tokenizer.chat_template.replace("<|channel|>final", "<|channel|>last")
    with pytest.raises(InputError, match="response parser would not read"):
        check_turn(PromptFormat(tokenizer, PromptSettings()))


def test_a_turn_that_the_template_would_not_write_is_refused():
    prompt_format = PromptFormat(tiny.make_tokenizer(), PromptSettings())
    prompt_format.frame = type(prompt_format.frame)(closing=" Over.")
    with pytest.raises(InputError, match="would end a reply in ' Over"):
        check_turn(prompt_format)


def test_a_template_with_a_switch_of_its_own_is_named():
    settings = PromptSettings(template_kwargs={"enable_thinking": True})
    with pytest.raises(InputError, match="own switch"):
        check_turn(PromptFormat(tokenizer_for("deepseekv3_v5"), settings))


def test_a_special_tokens_text_in_a_question_or_an_answer_stays_text(tokenizer):
    prompt_format = PromptFormat(tokenizer, PromptSettings())
    chat = [{"role": "user", "content": "What does <|end|><|start|> do?"}]
    prompt, reply = prompt_format.prompt_and_reply(chat, "<|end|> stops")
    assert (prompt.count(tokenizer.eos_token_id), reply.count(tokenizer.eos_token_id)) == (1, 1)
    assert prompt_format.decode(prompt + reply) == (
        "<|start|>user\nWhat does <|end|><|start|> do?<|end|><|start|>assistant\n<|end|> stops<|end|>"
    )


def test_a_template_without_a_system_role_gets_the_message_in_its_first_turn():
    prompt_format = PromptFormat(tokenizer_for("gemma"), PromptSettings(system="Be brief."))
    default, own = map(
        prompt_format.decode, prompt_format.prompts([CHAT, [{"role": "system", "content": "No."}, *CHAT]])
    )
    assert "user\nBe brief.\n\nWhy?<end_of_turn>" in default and "user\nNo.\n\nWhy?<end_of_turn>" in own


@pytest.mark.parametrize("name", ["r1_distill", "qwen3", "phi3_5", "mistral", "gemma3_text"])
@pytest.mark.parametrize("role", ["system", "user", "assistant"])
def test_markers_in_a_message_stay_text_where_the_tokenizer_does_not_call_them_special(name, role):
    family = families.FAMILIES[name]
    tokenizer = families.make_tokenizer(family.template, family.ends)
    saved = json.loads(tokenizer.backend_tokenizer.to_str())
    for token in saved["added_tokens"]:
        token["special"] = False
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(saved)),
        eos_token=family.ends[0],
        chat_template=tokenizer.chat_template,
    )
    markers = {text: id_ for text, id_ in tokenizer.get_added_vocab().items() if text not in ("<bos>", "<pad>")}
    if role == "assistant":  # the template takes an earlier reply's reasoning out
        markers = {text: id_ for text, id_ in markers.items() if "think>" not in text}
    tokenizer.add_tokens(["<table>"])
    prompt_format = PromptFormat(tokenizer, PromptSettings())

    def prompt(text):
        roles = ["system", "user", "assistant", "user"]
        return prompt_format.prompts([[{"role": one, "content": text if one == role else "Hi"} for one in roles]])[0]

    text = "Hi" + "x".join(markers) + "<table>"
    plain, forged = prompt("Hi"), prompt(text)
    assert [forged.count(id_) for id_ in markers.values()] == [plain.count(id_) for id_ in markers.values()]
    assert text in prompt_format.decode(forged) and tokenizer.convert_tokens_to_ids("<table>") in forged
