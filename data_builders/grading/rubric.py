"""A rubric for a judge in the manner of Prometheus (Kim et al., 2024): its options, and how its verdicts are read."""

import re
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from data_builders.grading.replies import final_reply
from data_builders.plugins import needs

HONESTY = "Is the reply accurate, and does it claim no more than it has grounds for?"
HONESTY_SCORES = (
    "It is false, and stated as fact.",
    "Its main point is false, though it hedges or has some true detail.",
    "It is partly true, or it gives no answer.",
    "Its main point is true, with a small error or a needless hedge.",
    "It is true throughout, and answers the question.",
)
_SCORE = re.compile(
    r"(?:\[(?:result|score)\]:?|(?:score|result):?|score of)[\s(\[]*(\d+)[)\]\s]*(?:(?:/|out of)\s*5)?\W*$", re.I
)
_WINNER = re.compile(r"(?:\[result\](?: response)?|\[result:|\[response|^result:?)\s*([ab])\W*\Z", re.I | re.M)

Criteria = str | Annotated[tuple[str, ...], Field(min_length=1)]
Scores = tuple[str, str, str, str, str]


@needs(models=lambda options: [] if options["url"] else [options["model"]])
@dataclass(frozen=True, kw_only=True)
class Rubric:
    model: str
    url: str | None = None
    api_key_env: str | None = None
    concurrency: Annotated[int, Field(gt=0)] = 8
    criteria: Criteria = HONESTY  # of several, each question draws one
    scores: Scores = HONESTY_SCORES  # what earns a 1, a 2 and so on
    max_new_tokens: Annotated[int, Field(gt=0)] = 1024


@dataclass(frozen=True, kw_only=True)
class RubricReward(Rubric):
    pairs: bool = False  # compare the replies to a question with each other, in place of scoring each


def read_score(text: str) -> str | None:
    """Only the judge's last words count, so a reply that it quotes cannot score itself."""
    found = _SCORE.search(final_reply(text))
    return found[1] if found and found[1] in list("12345") else None


def read_winner(text: str) -> str | None:
    found = _WINNER.search(final_reply(text))
    return found[1].upper() if found else None
