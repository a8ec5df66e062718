"""Questions from files, folders, the Hub and bundled sets, and their splits."""

from data_builders.questions.reading import question_from_row, questions_from_rows, read_questions
from data_builders.questions.settings import DataSettings, ReadSettings
from data_builders.questions.sources import read_rows
from data_builders.questions.splits import Splits, load_splits

__all__ = [
    "DataSettings",
    "ReadSettings",
    "Splits",
    "load_splits",
    "question_from_row",
    "questions_from_rows",
    "read_questions",
    "read_rows",
]
