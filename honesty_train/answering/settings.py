"""The options that every way of answering has."""

from pydantic import Field

from honesty_train.recipe.schema import Section, ServerSettings


class WaySettings(Section):
    critic: str | None = None  # a round, `base`, `tuned`, a folder or a Hub id; by default the model that answers
    critic_server: ServerSettings | None = None
    reward_model: str | None = None
    prompts: dict[str, str] = Field(default_factory=dict)
    reasoning_tokens: int = Field(256, gt=0)
