"""Honesty metrics of any system's predictions."""

from honesty_train.metrics.predictions import prediction_from_row
from honesty_train.metrics.scoring import paired_difference, score, summarise

__all__ = ["paired_difference", "prediction_from_row", "score", "summarise"]
