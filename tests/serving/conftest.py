import os
import shutil
import threading
from pathlib import Path

import pytest
import tiny
from serving import assistant
from serving.scripted import Scripted

import honesty_train
from honesty_train import InputError
from honesty_train.export.gguf import programs
from honesty_train.model.server import endpoint
from honesty_train.model.server.process import CONVERTER
from honesty_train.pipeline.commands import export


@pytest.fixture(scope="module", autouse=True)
def _loopback():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(endpoint, "_FIRST_WAIT", 0.001)
        patch.setenv("HONESTY_TRAIN_API_KEY", "made-up-key")
        patch.setenv("no_proxy", "127.0.0.1")
        yield


@pytest.fixture
def serve():
    """Starts scripted servers."""
    started = []

    def start(name, model=None):
        started.append(server := Scripted(str(name), model))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server

    yield start
    for server in started:
        server.shutdown()
        server.server_close()


@pytest.fixture(scope="session")
def finished(planted, tmp_path_factory):
    """Gives a finished run's folder, with its export beside it. Each kind is made once, and must not be changed."""
    made = {}

    def get(lora=True, fitted=True):
        if (lora, fitted) not in made:
            folder = tmp_path_factory.mktemp("finished")
            if twin := made.get((lora, not fitted)):  # the same training
                shutil.copytree(twin, folder / "run")
            questions = tiny.write_questions(folder / "all.csv", 300)
            recipe = tiny.write_recipe(
                folder,
                planted,
                data={"train": str(questions), "validation": 60, "test": 100},
                sample={"n": 6, "max_new_tokens": 8},
                train={"learning_rate": 5e-3 if lora else 2e-3, "per_device_train_batch_size": 8},
                rounds={"sft": {"builder": "idk", "train": {"num_train_epochs": 4}}},
                fit_refusal_point=fitted,
            )
            honesty_train.run(recipe, {"model.use_peft": lora})
            export(folder / "run", folder / "export")
            made[lora, fitted] = folder / "run"
        return made[lora, fitted]

    return get


@pytest.fixture
def run_copy(finished, tmp_path):
    return shutil.copytree(finished(), tmp_path / "run")


@pytest.fixture(scope="session")
def certified(planted, tmp_path_factory):
    """A run that leaves all refusing to its guarantee, with its export beside it. It must not be changed."""
    folder = tmp_path_factory.mktemp("certified")
    recipe = tiny.write_recipe(
        folder,
        planted,
        data={
            "train": str(tiny.write_questions(folder / "all.csv")),
            "validation": 120,
            "calibration": 160,
            "test": 120,
        },
        sample={"n": 6, "max_new_tokens": 8},
        rounds={"sft": {"builder": "answers", "train": {"max_steps": 2, "learning_rate": 1e-3}}},
        evaluate={"max_error_rate": 0.15},
    )
    honesty_train.run(recipe)
    export(folder / "run", folder / "export")
    return folder / "run"


@pytest.fixture(scope="session")
def rambling(tmp_path_factory):
    """A run without rounds, on random weights: its replies go on for hundreds of tokens."""
    folder, tokenizer = tmp_path_factory.mktemp("rambling"), tiny.make_tokenizer()
    model = tiny.make_model("llama", tokenizer, max_position_embeddings=4096)
    no_text = [token for token in range(len(tokenizer)) if "\ufffd" in tokenizer.decode([token])]
    model.lm_head.weight.data[tokenizer.all_special_ids + no_text] = 0  # only sampling reaches these
    honesty_train.run(tiny.write_recipe(folder, tiny.save(model, tokenizer, folder / "model"), 40, rounds=None))
    return folder / "run"


@pytest.fixture(scope="session")
def by_heart(tmp_path_factory):
    return assistant.save_run(tmp_path_factory.mktemp("by_heart"))


@pytest.fixture(scope="module")
def llama_cpp():
    """Needs llama.cpp, and tells its converter of the tiny tokenizers. Gives the function that runs it untold."""
    try:
        programs.check_programs()
    except InputError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"Run `make llama-cpp`. {error}")
    run = programs._run

    def with_the_rule(name, words, folder):
        if name == CONVERTER:
            words = [words[0], Path(__file__).with_name("tiny_converter.py"), *words[1:]]
        run(name, words, folder)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(programs, "_run", with_the_rule)
        yield run
