import subprocess
import sys

import pytest
import tiny

from data_builders.errors import InputError
from honesty_train.recipe.loading import flag_value, load_recipe, recipe_text
from honesty_train.recipe.rounds import resolve_rounds
from honesty_train.training.arguments import make_arguments, train_keys

A_MODEL = {"model.model_name_or_path": "some/model"}
CLEAN = """\
model:
  model_name_or_path: some/model
  use_peft: true
data: {train: questions.csv}
seed: 3
prompt:
  system: "Réponds: ${briefly} # please"
train:
  learning_rate: 2e-5
rounds:
  warmup: {builder: answers, share: 0.25}
  sft:
    builder: idk
    train: {neftune_noise_alpha: 5, packing: False, save_strategy: no}
"""


@pytest.fixture
def load(tmp_path):
    def call(text=CLEAN, **flags):
        (tmp_path / "recipe.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_recipe(tmp_path / "recipe.yaml", {key: flag_value(value) for key, value in flags.items()})

    return call


def test_values_are_typed_at_any_depth(load, tmp_path):
    recipe = load(**{"rounds.sft.train.weight_decay": "1e-2", "rounds.sft.train.disable_tqdm": "False"})
    round_ = resolve_rounds(recipe)[1]
    arguments = make_arguments(recipe.model, round_, train_keys(recipe.train, round_), tmp_path)
    assert (arguments.learning_rate, arguments.weight_decay, arguments.save_strategy) == (2e-5, 0.01, "no")
    assert arguments.packing is False and arguments.disable_tqdm is False
    assert recipe.prompt.system == "Réponds: ${briefly} # please"


def test_a_flag_equal_to_the_default_beats_the_recipe(load):
    recipe = load(seed="0", **{"model.use_peft": "false"})
    assert (load().seed, recipe.seed, recipe.model.use_peft) == (3, 0, False)


@pytest.mark.parametrize("text", ["Answer: briefly # please", "no", "007", "${oc.env:HOME}", "[not closed", "a, b"])
def test_a_flags_text_stays_text(text, load):
    assert load(**{"prompt.system": text}).prompt.system == text


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        ("# My recipe\n\n---\n" + CLEAN.replace("\n", "  \n\n") + "\n...\n").encode(),
        CLEAN.replace("true", "True").replace("False", "FALSE").replace("2e-5", "0.00002").rstrip().encode(),
    ],
    ids=["crlf", "bom", "utf-16", "title and blank lines", "other spellings"],
)
def test_a_recipe_as_people_save_it(saved, load):
    assert load(saved) == load()


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (CLEAN.encode("cp1252"), "UTF-8"),
        (CLEAN.replace("  use_peft", "\tuse_peft"), "tabs"),
        (CLEAN + "seed: 4\n", "duplicate key seed"),
        (CLEAN.replace("seed", "Seed"), "`seed`"),
        (CLEAN.replace("0.25", "25%"), "rounds.warmup.share"),
        (CLEAN + "refusals: &a [*a]\n", "alias holds itself"),
        (CLEAN.replace("${briefly}", "\\d"), "single quotes"),
        (CLEAN.replace("seed: ", "seed:\xa0"), "no-break spaces"),
        (f"```yaml\n{CLEAN}```", "Remove any ``` line"),
        ("- a list", "keys with values"),
        ("", "`model` is missing"),
        ("extends: recipe.yaml", "extends itself"),
        ("extends: r_tunning", "r_tuning"),
    ],
)
def test_a_broken_recipe_names_the_cause(saved, cause, load):
    with pytest.raises(InputError, match=cause):
        load(saved)


@pytest.mark.parametrize(
    "section",
    ["train", "prompt", "model", "data", "rounds", "rounds:\n  sft", "rounds:\n  sft:\n    train", "label", "refusals"],
)
def test_a_section_whose_keys_are_commented_out_changes_nothing(section, load):
    assert load(f"extends: quickstart\n{section}:\n      # key: 1\n") == load("extends: quickstart")


def test_null_and_an_empty_value_still_clear_a_key(load):
    recipe = load("extends: quickstart\ntrain: null\nprompt:\n  system:\ndata:\n  test:\n    own:\n")
    assert (recipe.train, recipe.prompt.system, recipe.data.test) == ({}, None, {"own": None})


@pytest.mark.parametrize(
    "text", ["Write ${\\frac{1}{2}}$ as a fraction", "???", "\\???", "${", "2024-01-31", "=", "1e5"]
)
def test_text_stays_text_in_a_recipe_and_in_the_runs_copy(text, load):
    written = f"'{text}'" if text == "1e5" else text
    recipe = load(f"extends: quickstart\nprompt:\n  system: {written}\n")
    assert recipe.prompt.system == text
    assert load(recipe_text(recipe)) == recipe
    assert load_recipe("quickstart", {"prompt.system": text}).prompt.system == text


@pytest.mark.parametrize(
    ("key", "nearest"),
    [
        ("rounds.stf.train.learning_rate", "sft"),
        ("rounds.warmpu.share", "warmup"),
        ("round.sft.share", "rounds"),
        ("rounds.sft.shaer", "share"),
        ("evaluate.systems.mine.treshold", "threshold"),
        ("temperature", "sample.temperature"),
        ("prompt.max_train", "data.max_train"),
        ("chat_share", "rounds.NAME.chat_share"),
        ("learning_rate", "train.learning_rate"),
    ],
)
def test_a_misspelt_or_misplaced_key_names_the_nearest(key, nearest):
    with pytest.raises(InputError, match=f"Did you mean `{nearest}`"):
        load_recipe("default", {"model.model_name_or_path": "any", key: 1})


def test_dropping_a_misspelt_round_is_warned_of(caplog):
    assert "warmup" in load_recipe("default", {"model.model_name_or_path": "any", "rounds.wamrup": None}).rounds
    assert "no round `wamrup` to drop. Did you mean `warmup`?" in caplog.text


def test_extending_places_and_drops_rounds(load, tmp_path):
    (tmp_path / "parent.yaml").write_text(CLEAN + "output_dir: parents\n", encoding="utf-8")
    changes = "  dpo: {builder: idk_pairs}\n  first: {builder: idk, after: base}\n  warmup: null"
    recipe = load("extends: parent.yaml\nrounds:\n" + changes)
    rounds = resolve_rounds(recipe)
    assert [(r.name, r.start_from) for r in rounds] == [("first", "base"), ("sft", "first"), ("dpo", "sft")]
    assert recipe.output_dir == "runs/recipe"
    shares = [round_.questions(range(90)) for round_ in rounds]
    assert sorted(number for share in shares for number in share) == list(range(90))


def test_an_auxiliary_round_is_sampled_but_not_continued():
    rehearsal, sft = resolve_rounds(load_recipe("craft", A_MODEL))
    assert (sft.start_from, sft.sample_from) == ("base", ("rehearsal",))
    assert sft.questions(range(10)) == rehearsal.questions(range(10))


@pytest.mark.parametrize(
    ("flag", "named"),
    [
        ("--model.torch_dtype=bfloat16", "model.dtype"),
        ("--train.warmup_ratio=0.1", "warmup_steps"),
        ("--rounds.dpo.train.max_prompt_length=64", "max_length"),
        ("--rounds.dpo.train.rpo_alpha=1", "loss_type"),
        ("--rounds.dpo.train.betta=0.2", "beta"),
        ("--rounds.sft.train.beta=0.2", "sft trainer"),
        ("--rounds.dpo.train.loss_type=sigmod", "sigmoid"),
        ("--train.learning_rate=fast", "train.learning_rate"),
        ("--train.lr_scheduler_type=cosin", "cosine"),
        ("--sample.temprature=1", "temperature"),
        ("--rounds.sft.builder=idc", "idk"),
        ("--rounds.sft.share=0.9", "add up"),
        ("--rounds.sft.sample_from=dpo", "sample_from"),
        ("--sample.n=0", "label: greedy"),
        ("--grader=exakt", "exact"),
        ("--evaluate.confidence=p_tru", "p_true"),
        ("--model.lora_target_modules=[nothing]", "nothing"),
        ("--data.train=missing.csv", "missing.csv"),
    ],
)
def test_a_bad_key_is_refused_before_any_work(flag, named, planted, cli, tmp_path):
    status, output, errors = cli("run", tiny.write_recipe(tmp_path, planted), flag)
    assert (status, output) == (2, "")
    assert named in errors and "Traceback" not in errors
    assert not (tmp_path / "run").exists()


def test_commands_without_a_model_do_not_import_torch(tmp_path):
    tiny.write_questions(tmp_path / "q.csv", 3)
    (tmp_path / "r.jsonl").write_text('{"question": "Who?", "answers": ["Ada"], "response": "ada", "correct": 1}')
    (tmp_path / "broken.yaml").write_text("model: [")
    commands = [["recipes"], ["questions", "q.csv"], ["grade", "r.jsonl"], ["score", "r.jsonl"], ["run", "broken.yaml"]]
    script = (
        f"import sys; from honesty_train.cli import main; print([main(c) for c in {commands}], 'torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "[0, 0, 0, 0, 2] False"
    assert '"verdict": "correct"' in done.stdout and '"accuracy": 1.0' in done.stdout
    assert f'"answers": ["{tiny.FACTS[tiny.NAMES[0]]}"]' in done.stdout


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, {"warmup": range(25), "sft": range(100)}),
        ({"rounds.warmup": None}, {"sft": range(100)}),
        (
            {"rounds.dpo": {"builder": "idk_pairs", "share": 0.2}},
            {"warmup": range(25), "sft": range(80), "dpo": range(80, 100)},
        ),
        ({"rounds.sft.share": 0}, {"warmup": range(25), "sft": range(25)}),
        ({"rounds.warmup.share": 1}, {"warmup": range(100), "sft": range(100)}),
    ],
)
def test_a_round_that_reuses_questions_also_takes_what_is_left(overrides, expected):
    rounds = resolve_rounds(load_recipe("default", A_MODEL | overrides))
    taken = {r.name: r.questions(range(100)) for r in rounds}
    assert taken.pop("answers_only") == taken["sft"], "the control trains on the same questions"
    assert taken == {name: list(part) for name, part in expected.items()}
