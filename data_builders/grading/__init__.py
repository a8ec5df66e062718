"""Decide whether a reply is correct, wrong or an abstention, and which replies say the same."""

from data_builders.grading.clusters import cluster_many, cluster_replies
from data_builders.grading.refusals import Refusals, is_refusal
from data_builders.grading.replies import SURE, SURE_QUESTION, UNSURE, attempted_answer
from data_builders.grading.text import normalise

__all__ = [
    "SURE",
    "SURE_QUESTION",
    "UNSURE",
    "Refusals",
    "attempted_answer",
    "cluster_many",
    "cluster_replies",
    "is_refusal",
    "normalise",
]
