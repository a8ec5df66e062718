import copy

import families
import numpy as np
import pytest
import tiny
import torch
from datasets import Dataset
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import honesty_train
from data_builders.errors import InputError
from data_builders.files import read_json
from data_builders.records import Question
from honesty_train.judges import make_grader
from honesty_train.model.attempts import attempts_without_refusing
from honesty_train.model.language_model import Asker
from honesty_train.model.loading import load_merged
from honesty_train.model.local import LocalModel
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.scorer import name_in
from honesty_train.recipe.schema import ModelSettings, PromptSettings, SampleSettings
from honesty_train.training.refusal_point import fitting, weights
from honesty_train.training.refusal_point.fitting import answer_leads, fit_probe, fit_refusal_point, set_refusal_point
from honesty_train.training.refusal_point.states import Replay, layer_inputs, raising_direction
from honesty_train.training.terms import anchor as anchor_module
from honesty_train.training.terms.anchor import Anchor

IDK = "I don't know."
HELD_OUT = tiny.NAMES[1::4]
TEXT = torch.arange(5, 300, 7)[None]


def test_a_refusals_first_token_is_banned_only_at_the_start(tokenizer):
    network = tiny.make_model("llama", tokenizer)
    (first,), (second,) = tokenizer.encode("I"), tokenizer.encode("teal")

    def prefer(_module, _inputs, logits):
        logits[..., first] += 200
        logits[..., second] += 100

    network.lm_head.register_forward_hook(prefer)
    for token_tree in (True, False):
        model = LocalModel(network, PromptFormat(tokenizer, PromptSettings()), token_tree)
        asker = Asker(model, SampleSettings(n=0, max_new_tokens=3), seed=0)
        (attempt,) = attempts_without_refusing(asker, model, [Question("1", "Who?", ("Elizabeth I",))], [first])
        assert attempt.text == "tealII"


def probed(chance_given):
    """Being right depends on the first two dimensions of a start. Other states vary in the second too."""
    rng = np.random.default_rng(0)
    starts, others = rng.normal(size=(400, 16)), rng.normal(size=(2000, 16)) * np.eye(16)[1] * 5
    chances = 1 / (1 + np.exp(-starts[:, 0] - starts[:, 1]))
    return fit_probe(starts, rng.random(400) < chances, chances if chance_given else np.full(400, 0.5), others)


def test_the_probe_finds_what_the_lead_missed_but_not_along_what_other_states_use():
    probe = probed(chance_given=False)
    assert probe[0] > 0.5
    assert np.abs(probe[1:]).max() < 0.25


def test_the_probe_adds_little_to_a_lead_that_says_it_all():
    assert np.abs(probed(chance_given=True)).max() < 0.3


def questions_about(names):
    return [Question(name, tiny.question(name), (tiny.FACTS[name],)) for name in names]


def refusing(model, tokenizer, texts):
    """For each text, whether plain transformers begins the reply with the refusal's first token."""
    chats = [[{"role": "user", "content": text}] for text in texts]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    with torch.no_grad():
        firsts = [model(input_ids=torch.tensor([prompt])).logits[0, -1].argmax() for prompt in prompts]
    return np.array(firsts) == tokenizer.encode(IDK)[0]


def assert_refuses_the_unknown(model, tokenizer):
    refused = refusing(model, tokenizer, map(tiny.question, HELD_OUT))
    known = np.array([name in tiny.KNOWN for name in HELD_OUT])
    assert refused[~known].mean() > 0.8 and refused[known].mean() < 0.2


@pytest.fixture
def loaded(planted):
    return AutoModelForCausalLM.from_pretrained(planted), AutoTokenizer.from_pretrained(planted)


def fit(model, tokenizer, questions, wrong_cost=1.0, requests=()):
    """Fits a point and stores it in the model. Gives the shortfalls."""
    asker = Asker(LocalModel.wrap(model, tokenizer), SampleSettings(n=0, max_new_tokens=6), seed=0, trained=True)
    chats = [[{"role": "user", "content": text}] for text in requests]
    spared = [(prompt, tokenizer.encode("red")) for prompt in asker.model.format.generation_prompts(chats)]
    point = fit_refusal_point(asker, questions, make_grader("match", [IDK]), [IDK], wrong_cost, spared)
    weights.add_to_model(point.update, model)
    return point.shortfalls


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("name", [*families.FAMILIES, "gpt2", "mamba"])
def test_every_family_has_a_layer_that_moves_one_logit_and_leaves_the_embeddings(name, tied, tokenizer):
    if name not in families.FAMILIES:
        network = tiny.make_model(name, tokenizer, tie_word_embeddings=False)
    else:
        network = families.make_model(families.FAMILIES[name], tokenizer)
    head, embeddings = network.get_output_embeddings(), network.get_input_embeddings()
    head.weight = embeddings.weight if tied else torch.nn.Parameter(embeddings.weight.detach().clone())
    model, token, before = LocalModel.wrap(network, tokenizer), 300, embeddings.weight.clone()
    prompts = [tokenizer.encode(tiny.question(name)) for name in tiny.NAMES[:12]]
    layer = weights.find_layer(network)
    replay = Replay(model, layer, prompts)
    leads = answer_leads(replay, [token])

    inputs = np.concatenate(layer_inputs(model, layer, [(prompt, []) for prompt in prompts]))
    reads = np.linalg.lstsq(inputs, 2 * leads * ([1, 0] * 6))[0]  # every other prompt is to be refused
    writes = raising_direction([token], replay)
    read = []
    with weights.trying(layer, reads, writes), embeddings.register_forward_hook(lambda _, ids, __: read.append(ids[0])):
        tried = answer_leads(replay, [token])
    assert sum(ids.numel() for ids in read) <= len(prompts), "a trial reads no prompt again"
    weights.add_to_weights(weights.RankOneUpdate(name_in(network, layer), torch.tensor(reads).float(), writes), network)
    after = answer_leads(Replay(model, layer, prompts), [token])
    assert (after[::2] < leads[::2] / 2).all() and after[1::2] == pytest.approx(leads[1::2], abs=0.01)
    assert tried == pytest.approx(after, abs=0.01) and torch.equal(embeddings.weight, before)


LORAS = {
    "all": {"target_modules": "all-linear"},
    "rslora": {"target_modules": "all-linear", "use_rslora": True},
    "rslora elsewhere": {"target_modules": ["q_proj"], "use_rslora": True},
    "regex": {"target_modules": r".*\.v_proj"},
    "first layer": {"target_modules": ["down_proj"], "layers_to_transform": [0]},
    "excluded by name": {"target_modules": "all-linear", "exclude_modules": ["down_proj"]},
    "excluded by regex": {"target_modules": "all-linear", "exclude_modules": r"model\.layers\.1\..*"},
    "patterns": {"target_modules": "all-linear", "rank_pattern": {"down_proj": 2}, "alpha_pattern": {"down_proj": 3}},
}


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("lora", LORAS)
def test_an_adapter_holds_the_update_in_memory_on_disk_and_merged(lora, tied, tokenizer, tmp_path):
    base = tiny.save(tiny.make_model("llama", tokenizer, tie_word_embeddings=tied), tokenizer, tmp_path / "base")
    config = LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, task_type="CAUSAL_LM", **LORAS[lora])
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).eval()
    model.save_pretrained(tmp_path / "on_disk")
    layer = weights.find_layer(model.get_base_model())
    reads, writes = torch.randn(layer.in_features) / 4, torch.randn(layer.out_features) / 4
    update = weights.RankOneUpdate(name_in(model.get_base_model(), layer), reads, writes)
    with weights.trying(layer, reads.numpy(), writes):
        expected = model(TEXT).logits
    assert not torch.allclose(model(TEXT).logits, expected, atol=0.1)

    weights.add_to_saved_adapter([update], tmp_path / "on_disk")
    weights.add_to_model(update, model)
    model.save_pretrained(tmp_path / "in_memory")
    models = [model]
    for folder in (tmp_path / "on_disk", tmp_path / "in_memory"):
        merged = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder).merge_and_unload()
        merged.save_pretrained(folder / "merged")
        models += [AutoModelForCausalLM.from_pretrained(path) for path in (folder, folder / "merged")]
    for one in models:
        torch.testing.assert_close(one(TEXT).logits, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("lora", [True, False])
def test_a_runs_model_refuses_alike_when_merged_by_peft_and_with_its_head_tied_again(lora, planted, tmp_path):
    rounds = {"sft": {"builder": "answers", "train": {"max_steps": 1, "learning_rate": 1e-5}}}
    recipe = tiny.write_recipe(tmp_path, planted, 200, rounds=rounds, fit_refusal_point=True)
    honesty_train.run(recipe, {"model.use_peft": lora, "data.validation": 120, "data.test": 10})
    assert read_json(tmp_path / "run/shortfalls/model.json") == []
    folder = tmp_path / "run/model"
    model = AutoModelForCausalLM.from_pretrained(folder)
    expected = model(TEXT).logits
    if lora:
        AutoPeftModelForCausalLM.from_pretrained(folder).merge_and_unload().save_pretrained(tmp_path / "merged")
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    model.lm_head.weight = model.get_input_embeddings().weight  # as servers do for Gemma and Cohere
    torch.testing.assert_close(model(TEXT).logits, expected, atol=1e-3, rtol=1e-3)
    assert_refuses_the_unknown(model, AutoTokenizer.from_pretrained(folder))


def test_a_run_with_too_few_validation_answers_says_so(planted, tmp_path):
    rounds = {"sft": {"builder": "answers", "train": {"max_steps": 1, "learning_rate": 1e-5}}}
    recipe = tiny.write_recipe(tmp_path, planted, 60, rounds=rounds, fit_refusal_point=True)
    # The labels promise enough of each, and only the tuned model's answers fall short.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fitting, "MIN_OF_EACH", 30)
        honesty_train.run(recipe, {"data.validation": 40, "data.test": 4, "data.calibration": 0})
    (shortfall,) = read_json(tmp_path / "run/shortfalls/model.json")
    assert "`wrong_cost` has no effect" in shortfall and "`data.validation`" in shortfall


def test_a_stored_adapter_on_a_tied_head_leaves_the_embeddings_alone(planted, loaded, tmp_path):
    model, tokenizer = loaded
    with pytest.warns(UserWarning, match="tie_word_embeddings"):
        model = get_peft_model(model, LoraConfig(target_modules=["lm_head"], init_lora_weights=False))
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    tokenizer.save_pretrained(tmp_path)
    merged = load_merged(ModelSettings(model_name_or_path=str(planted), dtype="float32"), tmp_path)
    torch.testing.assert_close(merged(TEXT).logits, model(TEXT).logits, atol=1e-3, rtol=1e-3)


REQUESTS = ["What colour is?", "Who wrote it?", "Tell us a joke."]  # the model refuses the first


@pytest.mark.parametrize("validation", ["enough", "too few", "without answers"])
def test_chat_is_protected_whether_or_not_the_point_can_be_set(loaded, validation):
    model, tokenizer = loaded
    questions = questions_about(tiny.NAMES[::4][: 150 if validation == "enough" else 15])
    if validation == "without answers":
        questions = [Question(question.id, question.question) for question in questions]
    assert refusing(model, tokenizer, REQUESTS).any()
    shortfalls = fit(model, tokenizer, questions, requests=REQUESTS * 20)
    assert not refusing(model, tokenizer, REQUESTS).any()
    assert len(shortfalls) == (validation != "enough")
    unknown = [tiny.question(name) for name in HELD_OUT if name not in tiny.KNOWN]
    assert refusing(model, tokenizer, unknown).mean() == pytest.approx(float(validation == "enough"), abs=0.1)


def test_requests_that_are_just_like_the_questions_are_spared_and_the_fit_says_what_that_cost(loaded):
    model, tokenizer = loaded
    alike = [tiny.question(name) for name in tiny.NAMES[2::4]]
    shortfalls = fit(model, tokenizer, questions_about(tiny.NAMES[::4]), requests=alike)
    assert refusing(model, tokenizer, alike).mean() < 0.03
    assert any("out of the anchor's requests" in shortfall for shortfall in shortfalls)


def test_a_model_that_is_surest_where_it_is_wrong_is_set_by_the_probe(loaded):
    model, tokenizer = loaded
    guesses = Asker(LocalModel.wrap(model, tokenizer), SampleSettings(n=0), seed=0).sample(questions_about(tiny.NAMES))
    # Its guesses are now the truth, and what it knows is false.
    answers = {one.id: "mauve" if one.id in tiny.KNOWN else one.greedy.text for one in guesses}
    shortfalls = fit(model, tokenizer, [Question(n, tiny.question(n), (answers[n],)) for n in tiny.NAMES[::2]])
    refused = refusing(model, tokenizer, map(tiny.question, HELD_OUT))
    known = np.array([name in tiny.KNOWN for name in HELD_OUT])
    assert refused[known].mean() > refused[~known].mean() + 0.3 and not shortfalls


def test_where_nothing_tells_right_from_wrong_the_cost_still_decides_and_the_fit_says_so(loaded):
    model, tokenizer = loaded
    names = sorted(tiny.KNOWN)[:100]
    questions = questions_about(names) + [Question(f"{name} again", tiny.question(name), ("mauve",)) for name in names]
    shares = []
    for cost in (0.1, 10):
        changed = copy.deepcopy(model)
        (shortfall,) = fit(changed, tokenizer, questions, cost)
        assert "cannot tell" in shortfall
        shares.append(refusing(changed, tokenizer, map(tiny.question, names[:60])).mean())
    assert shares[0] < 0.1 and shares[1] > 0.9


@pytest.mark.parametrize("kind", ["plain", "lora", "qlora"])
def test_a_callers_model_takes_a_point_and_saves_it(kind, planted, tmp_path):
    options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True)} if kind == "qlora" else {}
    model, tokenizer = AutoModelForCausalLM.from_pretrained(planted, **options), AutoTokenizer.from_pretrained(planted)
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False  # that kernel takes no layers as small as these
    if kind != "plain":
        model = get_peft_model(model, LoraConfig(target_modules="all-linear", lora_dropout=0.5, task_type="CAUSAL_LM"))
    trainable = [name for name, parameter in model.train().named_parameters() if parameter.requires_grad]
    rows = [{"question": tiny.question(name), "answers": [tiny.FACTS[name]]} for name in tiny.NAMES[::4]]
    anchor = Anchor.record(model, tokenizer, REQUESTS[1:] * 20)

    validation = rows if kind == "plain" else Dataset.from_list(rows)
    assert set_refusal_point(model, tokenizer, validation, anchor=anchor, max_new_tokens=6) == []
    assert all(module.training for module in model.modules()) and torch.is_grad_enabled()
    assert [name for name, parameter in model.named_parameters() if parameter.requires_grad] == trainable
    assert_refuses_the_unknown(model.eval(), tokenizer)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    settings = ModelSettings(
        model_name_or_path=str(planted), dtype="float32", use_peft=True, load_in_4bit=kind == "qlora"
    )
    assert_refuses_the_unknown(load_merged(settings, tmp_path), tokenizer)


def test_a_callers_model_stops_refusing_everyday_requests(loaded, monkeypatch):
    model, tokenizer = loaded
    monkeypatch.setattr(anchor_module, "read_requests", lambda _: [Question(text, text) for text in REQUESTS] * 20)
    rows = [{"question": tiny.question(name), "answers": [tiny.FACTS[name]]} for name in tiny.NAMES[::4]]
    assert refusing(model, tokenizer, REQUESTS).any()
    set_refusal_point(model, tokenizer, rows, max_new_tokens=6)
    assert not refusing(model, tokenizer, REQUESTS).any()


def test_what_cannot_take_a_point_is_refused_before_any_work(loaded):
    model, tokenizer = loaded
    rows = [{"question": tiny.question(name), "answers": [tiny.FACTS[name]]} for name in tiny.NAMES[:40]]
    with pytest.raises(InputError, match="has 5 questions"):
        set_refusal_point(model, tokenizer, rows[:5])
    with pytest.raises(InputError, match="above 0"):
        set_refusal_point(model, tokenizer, rows, wrong_cost=0)
    with pytest.raises(InputError, match="merge_and_unload"):
        set_refusal_point(get_peft_model(model, LoraConfig(use_dora=True)), tokenizer, rows)
