"""What `ask` and `serve` answer with: a finished run's model, its calibrated confidence and its threshold."""

import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from data_builders.errors import InputError
from data_builders.plugins import Spec
from honesty_train.chat.requests import Conversation
from honesty_train.responder.events import Answer
from honesty_train.responder.replier import Replier
from honesty_train.responder.system import System, check_base_model

__all__ = ["Answer", "Responder", "System", "check_base_model"]

AT_ONCE = 256  # questions


class Responder:
    """Answers as the run's evaluation did, from its folder or its export.

    `server` takes the keys of a recipe's `server` section. `answering` replaces the run's way of answering; the run's
    confidences and threshold then do not apply. `trust_remote_code` lets an export run the code that it names.
    `faq` is the sheet or the documents to answer from, in place of those of an FAQ run. `facts_only` puts every message
    under the threshold. `like_calibration` says that the questions come from the same source as the run's calibration
    questions, without which no answer is `guaranteed`.
    """

    def __init__(
        self,
        run_dir: str | Path,
        *,
        server: Mapping[str, Any] | None = None,
        answering: Spec | None = None,
        trust_remote_code: bool = False,
        faq: str | Path | None = None,
        facts_only: bool = False,
        like_calibration: bool = False,
    ) -> None:
        self._system = System(
            run_dir,
            server=server,
            answering=answering,
            trust_remote_code=trust_remote_code,
            faq=faq,
            like_calibration=like_calibration,
        )
        self._replier = Replier(self._system, threading.Event(), facts_only=facts_only)

    def ask(self, question: str | Conversation) -> Answer:
        """A text is taken for a question of fact. A conversation may also end in ordinary chat, as under `serve`."""
        return self.ask_many([question])[0]

    def ask_many(self, questions: Sequence[str | Conversation]) -> list[Answer]:
        if isinstance(questions, str) or any(isinstance(asked, Mapping) for asked in questions):
            raise InputError("`ask_many` takes a list of questions or of conversations. For one, use `ask`.")
        requests = [self._system.request(asked, is_fact=isinstance(asked, str)) for asked in questions]
        answers = []
        for start in range(0, len(requests), AT_ONCE):
            answers += [end.answer for end in self._replier.reply_to(requests[start : start + AT_ONCE])]
        return answers

    def close(self) -> None:
        self._replier.close()
        self._system.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
