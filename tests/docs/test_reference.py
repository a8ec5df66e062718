"""The pages name what the product has, with its real values, and their commands are ones that it takes."""

import re
import shlex
from pathlib import Path

import pytest
import yaml
from pydantic import BaseModel

from data_builders.builders import BUILDERS
from data_builders.labels import RULES
from data_builders.rewards import REWARDS
from honesty_train.answering.way import WAYS
from honesty_train.cli.arguments import parse
from honesty_train.confidence.registry import ESTIMATORS
from honesty_train.judges.registry import GRADERS
from honesty_train.recipe import schema
from honesty_train.recipe.loading import bundled_recipes, flag_value, load_recipe

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TEXT = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
REQUIRED = {"model.model_name_or_path": "MODEL", "data.train": "questions.csv"}


def recipe_keys():
    sections = [value for value in vars(schema).values() if isinstance(value, type) and issubclass(value, BaseModel)]
    return {key for section in sections for key in section.model_fields}


def shell_commands():
    """The words after each `honesty-train` in a shell block."""
    for block in re.findall(r"```sh\n(.*?)```", TEXT, re.S):
        for command in re.findall(r"^honesty-train (\w[^<>\n]*)", block.replace("\\\n", ""), re.M):
            yield shlex.split(command.replace("$PORT", "8000"), comments=True)


def values_in_force():
    """The rows of that table in docs/recipes.md, each as a dict by the table's header."""
    section = TEXT.partition("## The values in force")[2].partition("\n## ")[0]
    header, _, *rows = (line.replace("`", "").strip("| ").split(" | ") for line in re.findall(r"^\|.*", section, re.M))
    return [dict(zip(header, row, strict=True)) for row in rows]


def test_every_recipe_key_and_named_part_is_described():
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", TEXT))))
    offered = {*BUILDERS, *RULES, *REWARDS, *WAYS, *ESTIMATORS, *GRADERS, *bundled_recipes(), *recipe_keys()}
    assert offered - named == set()


@pytest.mark.parametrize("words", list(shell_commands()), ids=lambda words: " ".join(words[:2]))
def test_a_command_is_accepted(words):
    arguments = parse(words)
    if arguments.command in ("run", "pilot") and arguments.recipe in bundled_recipes():
        load_recipe(arguments.recipe, {key: flag_value(text) for key, text in arguments.keys.items()})


@pytest.mark.parametrize("name", ["default", "assistant"])
def test_the_values_in_force_are_the_recipes_own(name):
    recipe = load_recipe(name, REQUIRED)
    stated = {row["key"]: None if row[name] == "none" else yaml.safe_load(row[name]) for row in values_in_force()}
    assert len(stated) > 10
    assert load_recipe(name, REQUIRED | stated) == recipe
