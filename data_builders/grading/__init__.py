"""Decide whether a reply is correct, wrong or an abstention, and which replies say the same."""

from data_builders.grading.clusters import cluster_many, cluster_replies
from data_builders.grading.refusals import Refusals, classify_replies, is_refusal
from data_builders.grading.replies import DOUBT, ENOUGH, SURE, SURE_QUESTION, UNSURE, attempted_answer, standing_reply
from data_builders.grading.text import normalise

__all__ = [
    "DOUBT",
    "ENOUGH",
    "SURE",
    "SURE_QUESTION",
    "UNSURE",
    "Refusals",
    "attempted_answer",
    "classify_replies",
    "cluster_many",
    "cluster_replies",
    "is_refusal",
    "normalise",
    "standing_reply",
]
