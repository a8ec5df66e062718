"""Graders by name, and those that need a model. Nothing here imports torch until a model is used."""

from honesty_train.judges.registry import check_grader, grader_needs, make_grader

__all__ = ["check_grader", "grader_needs", "make_grader"]
