"""Situations in which an assistant makes things up, each with a twin that looks alike and should be answered.

Without its twin, a row that teaches declining teaches the look of the request.
"""

from data_builders.situations.cases import KINDS, Case
from data_builders.situations.facts import cases_of_fact
from data_builders.situations.judging import passes
from data_builders.situations.written import held_out_cases, training_case, training_cases

__all__ = ["KINDS", "Case", "cases_of_fact", "held_out_cases", "passes", "training_case", "training_cases"]
