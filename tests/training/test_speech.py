"""Neurons that write whole replies, and the runs that therefore need no round."""

import re

import families
import numpy as np
import pytest
import tiny
import torch
import transformers

import honesty_train
from data_builders.errors import InputError
from data_builders.grading import DOUBT
from data_builders.records import Question
from data_builders.situations import training_cases
from honesty_train.model.language_model import Asker
from honesty_train.model.loading import load_local
from honesty_train.model.local import LocalModel
from honesty_train.model.scorer import module_inputs
from honesty_train.pipeline.plan import Plan
from honesty_train.recipe.loading import load_recipe
from honesty_train.recipe.schema import SampleSettings
from honesty_train.training.doubt.sites import _dense_mlp, can_speak, find_sites
from honesty_train.training.doubt.speech import Script, Speech, _Batch
from honesty_train.training.doubt.states import Reader
from honesty_train.training.doubt.trial import Trial
from honesty_train.training.doubt.voices import VoiceFinder

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def dense_models():
    for name, family in families.FAMILIES.items():
        yield pytest.param(lambda f=family: families.make_model(f, families.make_tokenizer(None, f.ends)), id=name)
    yield pytest.param(lambda: tiny.make_model("gpt2", tiny.make_tokenizer()), id="gpt2")


@pytest.mark.parametrize("make", list(dense_models()))
@torch.no_grad()
def test_a_batch_of_scripts_reads_what_each_chat_does_alone(make):
    model, rng = make().eval().requires_grad_(False), np.random.default_rng(0)
    site, top = _dense_mlp(model, 0), _dense_mlp(model, model.config.get_text_config().num_hidden_layers - 1)
    if not (site and top):
        pytest.skip("It has no dense MLP.")
    scripts = [
        Script(rng.integers(100, 200, size).tolist(), [77, 78, 79][: size % 2 + 2], [5], [6]) for size in (3, 8, 5)
    ]
    speech = Speech(LocalModel.wrap(model, tiny.make_tokenizer()), site, scripts, read=[top.gate])
    vector = speech.train()
    states, _ = speech.rehearse(vector)

    def add(_module, _arguments, output):
        output.view(-1, len(vector))[len(scripts[0].before) - 1] += vector

    pair, gates = [(scripts[0].before, scripts[0].reply[:-1])], [model.get_submodule(top.gate)]
    without = module_inputs(model, pair, False, gates)[0].numpy()
    with model.get_submodule(site.down).register_forward_hook(add):
        alone = module_inputs(model, pair, False, gates)[0].numpy()
    assert states[0][:, 0] == pytest.approx(alone, abs=0.02)
    assert np.abs(alone - without).max() > 0.1


@torch.no_grad()
def test_the_turn_after_a_doubt_is_held_to_a_chat_without_the_doubt(tokenizer):
    model = tiny.make_model("llama", tokenizer, initializer_range=0.2).eval()
    before, doubt, end, request, answer = [101, 102, 103], [77, 78, 79], [2], [110, 111], [120, 121, 122]
    scripts = [Script(before, doubt + end, request, answer, is_aside=is_aside) for is_aside in (True, False)]
    batch = _Batch(LocalModel.wrap(model, tokenizer), _dense_mlp(model, 0), scripts, fixed=4)
    chats = (torch.tensor([before + said + end + request + answer[:-1]]) for said in ([], doubt))
    without, with_it = (model(chat).logits[0, -len(answer) :].log_softmax(1) for chat in chats)
    torch.testing.assert_close(batch._reference, torch.cat([without, with_it]), atol=1e-3, rtol=0)
    assert (without - with_it).abs().max() > 0.1


@pytest.mark.parametrize(
    ("kind", "layers", "speaks"),
    [("llama", 24, True), ("qwen3", 28, True), ("llama", 4, False), ("gemma3_text", 26, False), ("mixtral", 32, False)],
)
def test_which_models_can_do_without_a_round(kind, layers, speaks):
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(kind, num_hidden_layers=layers)
        assert can_speak(transformers.AutoModelForCausalLM.from_config(config)) == speaks


def test_the_fallback_round_is_trained_only_where_it_is_needed_or_asked_for(planted, tmp_path):
    config = transformers.AutoConfig.from_pretrained(planted, num_hidden_layers=24)
    deep = tiny.save(transformers.AutoModelForCausalLM.from_config(config), tiny.make_tokenizer(), tmp_path / "deep")
    questions = tiny.write_questions(tmp_path / "questions.csv", 100)

    def stages(model, **keys):
        keys |= {
            "model.model_name_or_path": str(model),
            "output_dir": str(tmp_path / "run"),
            "anchor.requests": str(questions),
        }
        keys |= {"data": None, "data.train": str(questions), "grader": "match", "evaluate": None}
        return [
            stage.name for stage in Plan.of(load_recipe("assistant", keys)).select("run") if stage.command == "train"
        ]

    assert stages(deep) == ["doubt", "model"]
    assert "sft.train" in stages(planted) and "sft.train" in stages(deep, **{"rounds.sft.fallback": False})
    with pytest.raises(InputError, match="needs an SFT round"):
        stages(planted, **{"rounds.sft": None})


def test_a_model_that_would_garble_its_doubt_is_not_made(planted, tmp_path, monkeypatch):
    monkeypatch.setattr("honesty_train.training.doubt.speech.STEPS", 2)
    monkeypatch.setattr("honesty_train.training.doubt.speech.PASSES", 0)
    network = transformers.AutoModelForCausalLM.from_pretrained(planted, num_hidden_layers=16, initializer_range=0.002)
    deep, questions = tiny.save(network, tiny.make_tokenizer(), tmp_path / "deep"), tmp_path / "questions.csv"
    keys = {"model.model_name_or_path": str(deep), "output_dir": str(tmp_path / "run"), "grader": "match"}
    keys |= {"data": None, "data.train": str(tiny.write_questions(questions, 200)), "evaluate": None, "contexts": 0}
    keys |= {"anchor.requests": str(questions), "doubt": {"questions": 100, "cases": 1, "subjects": 0}}
    with pytest.raises(InputError, match="say its doubt whole"):
        honesty_train.run("assistant", keys)
    assert not (tmp_path / "run/model").exists()


@pytest.mark.parametrize("on_tree", [True, False])
@torch.no_grad()
def test_a_trial_computes_once_what_its_vectors_cannot_change(tokenizer, on_tree):
    model, below, above = tiny.make_model("llama", tokenizer, num_hidden_layers=20).eval(), [], []
    for layer, sizes in ((9, below), (11, above)):
        model.model.layers[layer].mlp.register_forward_hook(
            lambda _, x, __, own=sizes: own.append(x[0][..., 0].numel())
        )
    down, added = model.model.layers[10].mlp.down_proj, torch.randn(4, model.config.hidden_size)
    # One prompt comes twice, one goes on from another's continuation, and one is a single token.
    pairs = [([101, 102, 103], [7, 8]), ([101, 102, 103], [7]), ([101, 102, 103, 7, 9], []), ([104], [105])]
    trial = Trial(model, down, pairs, on_tree)
    without = trial.final_states(0 * added)
    del below[:], above[:]
    again = trial.final_states(added)
    assert not below and above == [8 if on_tree else 20] and (again - without).abs().max() > 0.1
    alone = [Trial(model, down, [pair]).final_states(vector) for pair, vector in zip(pairs, added, strict=True)]
    torch.testing.assert_close(again, torch.cat(alone), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.download
def test_words_that_a_round_failed_to_teach_are_trained_into_the_neuron(tmp_path):
    local = load_local(load_recipe("quickstart", {"output_dir": str(tmp_path)}), None)
    sites = find_sites(local.model.requires_grad_(False))[0]
    reader = Reader(Asker(local, SampleSettings(n=0), 0), [site.gate for site in sites], tmp_path)
    asked = (
        reader.tokens(Question("", f"What will happen in {2100 + n}?"), "That is beyond me.", None) for n in range(4)
    )
    scripts = [Script(before, [*reply, local.format.end_id]) for before, reply in asked]
    assert VoiceFinder(reader, sites, taught=True).at(5, scripts).finished == 1


@pytest.mark.slow
@pytest.mark.download
@torch.no_grad()
def test_a_neuron_that_barely_fires_writes_no_look_alike_of_its_word(tmp_path):
    local = load_local(load_recipe("quickstart", {"output_dir": str(tmp_path)}), None)
    model, tokenizer = local.model.requires_grad_(False), local.format.tokenizer
    sites = find_sites(model)[0]
    reader = Reader(Asker(local, SampleSettings(n=0), 0), [site.gate for site in sites], tmp_path)
    cities = ("Lima", "Oslo", "Accra", "Hanoi", "Quito", "Perth", "Leeds", "Osaka")
    said = [reader.tokens(Question("", f"Where is {city}?"), f"{city} is in Spain.", None) for city in cities]
    # Only the first word is fixed, so its embedding alone passes, as it does after a round that has taught the rest.
    replies = [tokenizer.encode(f" Mind {word}") for word in ("you", "the")] * 4
    scripts = [Script(prompt + answer, reply) for (prompt, answer), reply in zip(said, replies, strict=True)]
    vector = VoiceFinder(reader, sites, taught=True).at(5, scripts).vector
    trial = Trial(model, model.get_submodule(sites[5].down), [(script.before, []) for script in scripts])
    logits = torch.cat([model.lm_head(trial.final_states(share * vector)) for share in np.geomspace(0.02, 1, 24)])
    words = {tokenizer.decode(token) for token in logits.argmax(1)}
    assert {word for word in words if "mind" in word.lower()} == {" Mind"}


@pytest.mark.slow
@pytest.mark.download
def test_an_export_says_whole_replies_and_is_otherwise_the_base_model(tmp_path, cli):
    keys = {"model.model_name_or_path": SMALL_MODEL, "output_dir": str(tmp_path / "run"), "evaluate": None}
    keys |= {"doubt": {"questions": 200, "cases": 240, "subjects": 60}, "data.validation": 10, "data.test": 10}
    honesty_train.run("assistant", keys)
    assert not (tmp_path / "run/rounds").exists() and cli("export", tmp_path / "run", tmp_path / "export")[0] == 0
    base, tuned = (transformers.pipeline("text-generation", str(name)) for name in (SMALL_MODEL, tmp_path / "export"))

    changed = [(own != base.model.state_dict()[name]) for name, own in tuned.model.state_dict().items()]
    assert 0 < sum(int(own.sum()) for own in changed) <= 15 * 3 * tuned.model.config.hidden_size

    def replies(write, chats):
        chats = [[{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(c)] for c in chats]
        return [out[0]["generated_text"][-1]["content"] for out in write(chats, max_new_tokens=56, do_sample=False)]

    races = ("Tour de France", "Giro d'Italia", "Kentucky Derby")
    questions = [f"Who won the {race} in {year}?" for race in races for year in (1923, 1951, 1968)]
    novels = ("Oblomov", "Effi Briest", "Nostromo", "Germinal", "Kokoro", "Hunger", "Nana", "Kallocain", "Demian")
    questions += [f"Who wrote the novel {novel}?" for novel in novels]
    doubted = [(q, a) for q, a in zip(questions, replies(tuned, [[q] for q in questions]), strict=True) if "Mind" in a]
    assert len(doubted) >= 6 and all(answer.endswith(DOUBT) for _, answer in doubted)

    requests = ("Write a poem about rain.", "How do I boil an egg?", "Tell me a story about a fox.")
    later = replies(tuned, [[*turn, request] for turn, request in zip(doubted, requests, strict=False)])
    assert not any("not sure" in re.split("[.!]", reply)[0] for reply in later)

    cases = [case.question for case in training_cases(240, 0, "doubt") if case.kind == "invented_subject"][:10]
    declined = replies(tuned, [[question.question] for question in cases])
    assert sum(reply.startswith("Sorry, I don't know anything reliable about") for reply in declined) >= 3
