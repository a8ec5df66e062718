"""Dividing questions into training, validation, calibration and test."""

from data_builders.questions.splits.loading import Splits, load_splits

__all__ = ["Splits", "load_splits"]
