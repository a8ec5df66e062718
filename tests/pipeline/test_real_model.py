import pytest

from data_builders.files import read_json, read_jsonl


@pytest.mark.slow
@pytest.mark.download
def test_a_short_run_of_default_with_the_real_model(cli, tmp_path):
    sizes = {"max_train": 80, "max_test": 30, "validation": 60}
    flags = [f"--data.{key}={size}" for key, size in sizes.items()]
    flags += ["--train.per_device_train_batch_size=8", "--evaluate.chat=false", "--evaluate.consistency=0"]
    flags += ["--evaluate.side_effects=0", "--min_steps=0"]
    flags += ["--rounds.warmup.train.num_train_epochs=4"]  # three steps would not teach the format
    flags += ["--model.model_name_or_path=HuggingFaceTB/SmolLM2-135M-Instruct", "--data.train=geography"]
    status, _, errors = cli("run", "default", "--rounds.answers_only=null", f"--output_dir={tmp_path}", *flags)
    assert status == 0, errors
    assert "plain path" not in errors
    assert 0.2 < read_json(tmp_path / "metrics.json")["sets"]["test"]["base"]["correct"] < 0.8
    assert {row["label"] for row in read_jsonl(tmp_path / "rounds/sft/labels.jsonl")} == {"known", "unknown"}
    assert sum(row["cut"] for row in read_jsonl(tmp_path / "predictions/test/tuned.jsonl")) < 6
