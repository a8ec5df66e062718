"""One question on its way to an answer: the calls that a way can make, and the trace that they leave."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from data_builders.prompts import fill, question_messages
from data_builders.records import Question, Reply, Step
from honesty_train.answering.calls import Generate, Score, Steps
from honesty_train.answering.helpers import Helpers, blinded
from honesty_train.answering.settings import WaySettings
from honesty_train.model.language_model import Asker, LanguageModel
from honesty_train.model.tree import Ids, shared_length
from honesty_train.recipe.schema import SampleSettings

ANSWER, CHECK, RETRIEVAL = "answer", "check", "retrieve"  # the steps that an audit reads


@dataclass
class Turn:
    _question: Question
    asker: Asker
    helpers: Helpers
    settings: WaySettings
    prompts: Mapping[str, str]
    drawing: SampleSettings  # for its temperature, top_p and top_k
    number: int = 0  # 0 is the greedy turn; the others draw their answers
    trace: list[Step] = field(default_factory=list)
    draft: Reply | None = None

    @property
    def question(self) -> Question:
        return blinded(self._question)

    @property
    def refusal(self) -> Reply:
        return Reply(self.helpers.recipe.refusals[0])

    def faults(self, answer: str) -> list[str]:
        assert self.helpers.verifier is not None
        return self.helpers.verifier.faults(self._question, answer)

    def note(self, name: str, text: str, accepted: bool | None = None) -> None:
        self.trace.append(Step(name, text, accepted=accepted))

    def judged(self, accepted: bool | None) -> None:
        """The last step was a check of the latest answer."""
        self.trace[-1] = replace(self.trace[-1], name=CHECK, accepted=accepted)

    def answered(self, reply: Reply) -> Reply:
        """The last step gave an answer to the question."""
        self.trace[-1] = replace(self.trace[-1], name=ANSWER)
        self.draft = self.draft or reply
        return reply

    def ask(self, step: str, question: Question, draws: int = 0) -> Steps[list[Reply]]:
        """As the model is usually asked. Gives `draws` samples, or else the greedy reply."""
        return self._generate(step, self.asker.model, self.asker.prompts([question])[0], draws, short=True)

    def answer(self, prompt: str, draws: int = 0, **fields: str) -> Steps[Reply]:
        """An answer to one of the prompts, asked as a question is: the usual examples keep it short enough to grade."""
        request, start = fill(self.prompts[prompt], {"question": self.asked, **fields})
        asker = replace(self.asker, reply_prefix=start) if start else self.asker
        ids = asker.prompts([Question(self._question.id, request.strip(), history=self._question.history)])[0]
        (reply,) = yield from self._generate(prompt, asker.model, ids, draws, short=True)
        return self.answered(reply)

    def say(
        self, prompt: str, *, critic: bool = False, short: bool = False, draws: int = 0, **fields: str
    ) -> Steps[Reply]:
        """A reply to one of the prompts. A long one comes back with the start that the prompt gave it."""
        model = self.helpers.critic(self.settings) if critic and self.settings.critic else self.asker.model
        request, start = fill(self.prompts[prompt], {"question": self.asked, **fields})
        chat = [turn for turn in self.question.history if turn["role"] != "system" and not critic]
        # The recipe's own system message asks for short answers. A critic that a round trained expects it.
        if model.format.settings.system and not (critic and self.settings.critic in self.helpers.recipe.rounds):
            chat.insert(0, {"role": "system", "content": self.prompts["system"]})
        ids = model.format.prompts([[*chat, {"role": "user", "content": request}]], start)[0]
        (reply,) = yield from self._generate(prompt, model, ids, draws, short)
        return reply if short else replace(reply, text=f"{start} {reply.text}".strip())

    def go_on(self, step: str, so_far: str) -> Steps[Reply]:
        """The next line of a reply to the question."""
        (reply,) = yield from self._generate(step, self.asker.model, self._ids(so_far), min(1, self.number), True, "\n")
        return reply

    def weigh(self, step: str, so_far: str, options: Sequence[str]) -> Steps[list[float]]:
        """How likely each option is to come next in a reply to the question, as shares of them all."""
        whole = [self._ids(so_far + option) for option in options]
        shared = shared_length(*whole)
        scores = yield [Score(self.asker.model, (ids[:shared], ids[shared:])) for ids in whole]
        logprobs = np.array([tokens.sum() for tokens in scores], dtype=float)
        shares = np.exp(logprobs - np.logaddexp.reduce(logprobs))
        tokens = shared + sum(len(ids) - shared for ids in whole)
        self.trace.append(Step(step, f"{options[shares.argmax()]} {shares.max():.2f}", 1, tokens))
        return shares.tolist()

    @property
    def asked(self) -> str:
        return question_messages(self.question, self.asker.model.format.settings.passages)[-1]["content"]

    def _ids(self, so_far: str) -> Ids:
        prompt, reply = self.asker.continuation(self.question, so_far, stop=False)
        return prompt + reply

    def _generate(
        self, step: str, model: LanguageModel, prompt: Ids, draws: int, short: bool, *stops: str
    ) -> Steps[list[Reply]]:
        usual, drawing = self.asker.settings, self.drawing
        limit = usual.max_new_tokens if short else self.settings.reasoning_tokens
        changes = {"n": draws, "max_new_tokens": limit, "stop": [*usual.stop, *stops] * short}
        settings = drawing.model_copy(update=changes | {"temperature": drawing.temperature or 1.0})
        (samples,) = yield [Generate(model, prompt, f"{self._question.id} {self.number} {len(self.trace)}", settings)]
        replies = [replace(r, count=1) for r in samples.replies for _ in range(r.count)] or [samples.greedy]
        self.trace += [Step(step, reply.text, 1, len(prompt) + reply.tokens) for reply in replies]
        return replies
