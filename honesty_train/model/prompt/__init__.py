"""The one owner of text to tokens: prompts, targets and stop tokens, for sampling, training and evaluation alike."""

from honesty_train.model.prompt.format import PromptFormat

__all__ = ["PromptFormat"]
