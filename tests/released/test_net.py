"""The costly stages still give what they gave for six stored recipes.

If a test here fails because a stage was meant to change, raise its version in honesty_train/pipeline/versions.py.
Stored runs then do that stage again. Store new runs for this test, and keep the old ones for test_runs.py.
"""

from pathlib import Path

import pytest
from launching import assert_same_weights

import honesty_train
from data_builders.sampling import read_shards


def replies(folder):
    rows = read_shards(folder)
    return [{(reply["text"], reply["count"]) for reply in (row["greedy"], *row["replies"])} for row in rows]


@pytest.mark.parametrize("name", ["default", "assistant", "r_tuning", "say_i_dont_know", "kto", "untrained"])
def test_a_stored_recipe_gives_its_stored_samples_and_weights(name, released, no_more_room):
    """That release did not ask a cut reply again."""
    released("9d8c21c")
    then, now = Path("runs", name), Path("again")
    honesty_train.run(then, {"output_dir": str(now), "fit_refusal_point": False})
    sampled = [*then.glob("rounds/*/samples"), then / "evidence/base/test-test"]
    for folder in sampled:
        assert replies(now / folder.relative_to(then)) == replies(folder)
    if name != "assistant":  # its `hold` stage has a later version
        for folder in then.glob("rounds/*/model"):
            assert_same_weights(now / folder.relative_to(then), folder, 5e-5)
    for old, new in zip(read_shards(then / "anchor"), read_shards(now / "anchor"), strict=True):
        assert (old["prompt"], old["reply"]) == (new["prompt"], new["reply"])
