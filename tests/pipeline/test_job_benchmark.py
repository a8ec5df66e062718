"""The benchmark of a whole run compares like with like, and counts what each contender computes."""

import pytest
import tiny

from benchmarks.job.__main__ import measure
from data_builders.files import read_jsonl


@pytest.mark.slow
def test_stock_tools_give_the_same_replies_from_more_tokens(planted, tmp_path):
    recipe = tiny.write_recipe(tmp_path, planted, 60, rounds={"sft": {"builder": "answers"}})
    _, ours = measure(recipe, [], tmp_path / "ours")
    seconds, plain = measure(recipe, [], tmp_path / "plain", plain=True)

    def replies(contender):
        files = sorted((tmp_path / contender / "run" / "predictions").rglob("*.jsonl"))
        return [row["response"] for file in files for row in read_jsonl(file)]

    assert replies("ours") and replies("ours") == replies("plain")
    assert all(0 < ours[stage] < plain[stage] for stage in ("sft.train", "evaluate.base", "evaluate.tuned"))
    assert ours["sft.build"] == 0 and seconds["export"] > 0
