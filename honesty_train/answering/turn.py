"""One question on its way to an answer: the calls that a way can make, and the trace that they leave."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from data_builders.builders.revisions import FIND_ERROR
from data_builders.errors import InputError, did_you_mean
from data_builders.grading import Refusals
from data_builders.plugins import Needs
from data_builders.prompts import FIELD, fill, question_messages
from data_builders.records import Message, Passage, Question, Reply, Step
from honesty_train.answering.calls import Generate, Rate, Score, Steps, relative_size
from honesty_train.answering.finder import Finder, RowMatch
from honesty_train.answering.gates import FittedGate
from honesty_train.answering.helpers import Helpers, WaySettings, blinded
from honesty_train.model.language_model import Asker, LanguageModel
from honesty_train.model.tree import Ids, shared_length
from honesty_train.recipe.schema import SampleSettings

STYLES = {
    "step_by_step": "{question}\nThink it through one step at a time.{reply}Step 1:",
    "fact_and_reflection": "{question}\nList the facts that you know about this, then reflect on them.{reply}Facts:",
    "least_to_most": "{question}\nBreak this into simpler questions and answer them, the easiest first.{reply}1.",
    "self_ask": "{question}\nAsk yourself any follow-up questions that are needed, and answer each.{reply}Follow-up:",
    "step_back": "{question}\nFirst ask and answer a more general question, then apply that.{reply}General question:",
    "plan_and_solve": "{question}\nMake a short plan, then carry it out.{reply}Plan:",
}
PROMPTS = STYLES | {
    "system": "You are a careful assistant. Be brief.",
    "conclude": "Your notes:\n{reasoning}\n\n{question}",
    "critique": "Question: {question}\nProposed answer: {answer}\n"
    "Is the proposed answer correct? Begin with Yes or No, then give your reason.",
    "revise": "{history}\n\nAnswer again, and better.\n{question}",
    "reflect": "Question: {question}\nYour answer was rejected: {answer}\n{feedback}\n"
    "Say in one sentence what you will do differently.{reply}Next time I will",
    "remember": "Notes from your earlier tries:\n{memory}\n\n{question}",
    "research": "Question: {question}\nProposed answer: {answer}\n{notes}"
    "You are the researcher. Is the answer free of problems? Begin with Yes or No, then name the main problem.",
    "decide": "Question: {question}\nYour answer: {answer}\nA researcher objects: {feedback}\n"
    "You are the decider. Is the objection right? Begin with Yes or No.",
    "find_error": FIND_ERROR,
    "mend_steps": "{question}\n\nYour steps:\n{steps}\n{feedback}\n\nWrite the steps again, corrected.{reply}Step 1:",
    "apply_principle": "Question: {question}\nReply: {answer}\nPrinciple: {principle}\n"
    "Say briefly how the reply falls short of the principle, if it does.{reply}Critique:",
    "by_principle": "A draft answer: {answer}\n{feedback}\n\nAnswer again, keeping to the principle.\n{question}",
    "plan_checks": "Question: {question}\nProposed answer: {answer}\n"
    "Write short questions that would check the facts in this answer, one on each line.{reply}1.",
    "after_checks": "A draft answer: {answer}\nChecked facts:\n{feedback}\n\n{question}",
    "with_passages": "{passages}\n\n{question}",
    "most_consistent": "Question: {question}\nReplies:\n{replies}\n"
    "Which reply agrees best with the others? Give its letter.{reply}The most consistent reply is",
    "merge_replies": "Several tries at the question below:\n{replies}\n\nKeep what they agree on.\n{question}",
    "sum_up": "Use these statements and nothing else:\n{statements}\n\n{question}",
    "recover": 'The answer to "{masked}" is: {answer}\nWhat is X?{reply}X is',
    "next_step": "{question}\n{steps}Write the next step towards the answer, in one sentence.{reply}Next step:",
    "rate_steps": "Question: {question}\nSteps:\n{steps}Are these steps correct and useful? Say Yes or No.",
    "merge_thoughts": "{question}\nSome lines of thought:\n{thoughts}\nJoin their sound parts in one.{reply}Step 1:",
    "refine_thought": "{question}\nYour steps:\n{steps}\nWrite them again, with any error corrected.{reply}Step 1:",
}
ANSWER, CHECK, GATE, RETRIEVAL = "answer", "check", "gate", "retrieve"  # the steps that an audit reads


def edited_prompts(changes: Mapping[str, str]) -> dict[str, str]:
    for name, text in changes.items():
        if name not in PROMPTS:
            raise InputError(f"There is no prompt `{name}`. {did_you_mean(name, PROMPTS)}")
        allowed = {"reply", *FIELD.findall(PROMPTS[name])}
        unknown = sorted(set(FIELD.findall(text)) - allowed)
        if unknown:
            raise InputError(f"The prompt `{name}` has no field {{{unknown[0]}}}. {did_you_mean(unknown[0], allowed)}")
    return PROMPTS | dict(changes)


@dataclass
class Turn:
    """What a way of answering receives. The methods that call a model are used with `yield from`."""

    _question: Question
    asker: Asker
    helpers: Helpers
    settings: WaySettings
    prompts: Mapping[str, str]
    needs: Needs
    drawing: SampleSettings  # for its temperature, top_p and top_k
    number: int = 0  # 0 is the greedy turn; the others draw their answers
    trace: list[Step] = field(default_factory=list)
    draft: Reply | None = None
    gates: Sequence[FittedGate] = ()
    weight: float = 1.0  # of its model's tokens

    @property
    def question(self) -> Question:
        """Without its reference answers."""
        return blinded(self._question)

    @property
    def refusal(self) -> Reply:
        return Reply(self.refusals[0])

    @property
    def refusals(self) -> Refusals:
        return Refusals(self.helpers.recipe.refusals)

    @property
    def draws(self) -> int:
        """For an answer: 0 in the greedy turn, and 1 in a turn that makes one of a question's samples."""
        return min(1, self.number)

    def faults(self, answer: str) -> list[str]:
        """What the recipe's verifier finds wrong with the answer."""
        if not self.needs.verifier or self.helpers.verifier is None:
            raise _undeclared("turn.faults", "verifier")
        return self.helpers.verifier.faults(self._question, answer)

    def consulting(self, name: str) -> "Turn":
        """The same turn and trace, with another model."""
        asker = self.helpers.consulted(name, self.asker)
        return replace(self, asker=asker, weight=relative_size(asker.model, self.asker.model))

    def search(self, query: str | None = None) -> list[Passage]:
        """The passages that best match the query, which is by default the question."""
        if not self.needs.retrieval or self.helpers.library is None:
            raise _undeclared("turn.search", "retrieval")
        found = self.helpers.library.search(query or self._question.question)
        self.note(RETRIEVAL, "; ".join(passage.id for passage in found))
        return found

    def is_on_topic(self) -> bool:
        """Whether the request is about the FAQ at all."""
        (is_about,) = self._finder.on_topic([self._question.question])
        self.note("topic", "the FAQ's" if is_about else "another")
        return is_about

    def best_match(self) -> RowMatch | None:
        """A near miss that was made from a row is asked with that row hidden."""
        hidden = None if self._question.answerable else self._question.group
        match = self._finder.best_match(self._question.question, hidden)
        self.note(RETRIEVAL, match.row.id if match else "")
        return match

    @property
    def _finder(self) -> Finder:
        if not self.needs.faq or self.helpers.finder is None:
            raise _undeclared("turn.best_match", "faq")
        return self.helpers.finder

    def chance_of_refusing(self, question: Question) -> Steps[float]:
        """That the model's reply to the question is one of the recipe's refusals."""
        pairs = [self.asker.continuation(question, refusal, stop=False) for refusal in self.refusals]
        scores = yield [Score(self.asker.model, pair) for pair in pairs]
        chance = min(1.0, sum(float(np.exp(tokens.sum())) for tokens in scores))
        self.trace.append(Step("refusing", f"{chance:.2f}", calls=1, tokens=sum(map(len, pairs[0]))))
        return chance

    def chat(self) -> Steps[Reply]:
        """The model's own reply, of any length up to `reasoning_tokens`."""
        prompt = self.asker.prompts([self.question])[0]
        (reply,) = yield from self._generate("chat", self.asker.model, prompt, draws=self.draws, short=False)
        return reply

    def rate(self, answers: Sequence[str]) -> Steps[list[float]]:
        """The reward model's score for each answer."""
        if self.settings.reward_model is None:
            raise _undeclared("turn.rate", "reward_model")
        model = self.helpers.reward_model(self.settings.reward_model)
        scores = yield [Rate(model, (self.question, answer)) for answer in answers]
        for answer, score in zip(answers, scores, strict=True):
            self.trace.append(
                Step("rate", f"{score:+.2f} {answer}", calls=1, tokens=len(model.ids(self.question, answer)))
            )
        return scores

    def record(self, step: Step) -> None:
        self.trace.append(replace(step, weight=self.weight))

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
        prompt = self.asker.prompts([question])[0]
        return self._generate(
            step, self.asker.model, prompt, draws=draws, short=True, bare=partial(self._bare, "", question)
        )

    def answer(self, prompt: str, *, draws: int = 0, **fields: str) -> Steps[Reply]:
        """An answer to a prompt, asked as a question is: the usual examples keep it short enough to grade."""
        step, request, start = self._filled(prompt, fields)
        asker = replace(self.asker, reply_prefix=start) if start else self.asker
        ids = asker.prompts([Question(self._question.id, request.strip(), history=self._question.history)])[0]
        (reply,) = yield from self._generate(
            step,
            asker.model,
            ids,
            draws=draws,
            short=True,
            bare=lambda: asker.prompts([replace(self.question, passage=None)])[0],
        )
        return self.answered(reply)

    def say(
        self, prompt: str, *, critic: bool = False, short: bool = False, draws: int = 0, **fields: str
    ) -> Steps[Reply]:
        """A reply to a prompt. A long one comes back with the start that the prompt gave it."""
        model = self.helpers.critic(self.settings) if critic and self.settings.critic else self.asker.model
        step, request, start = self._filled(prompt, fields)
        ids = model.format.prompts([self._chat(model, request, critic=critic)], start)[0]
        (reply,) = yield from self._generate(step, model, ids, draws=draws, short=short)
        return reply if short else replace(reply, text=f"{start} {reply.text}".strip())

    def lines(self, prompt: str, *, draws: int, **fields: str) -> Steps[list[str]]:
        """Sampled replies to a prompt, of one line each. Empty ones are left out."""
        model, (step, request, start) = self.asker.model, self._filled(prompt, fields)
        ids = model.format.prompts([self._chat(model, request)], start)[0]
        replies = yield from self._generate(step, model, ids, draws=draws, short=False, stops=["\n"])
        return [reply.text for reply in replies if reply.text]

    def choose(self, prompt: str, options: Sequence[str], **fields: str) -> Steps[list[float]]:
        """How likely each option is as the reply to a prompt, as shares of them all."""
        model, (step, request, start) = self.asker.model, self._filled(prompt, fields)
        pairs = (model.format.prompt_and_reply(self._chat(model, request), o, start, stop=False) for o in options)
        return self._shares(step, [asked + reply for asked, reply in pairs], options)

    def go_on(self, step: str, so_far: str) -> Steps[Reply]:
        """The next line of a reply to the question."""
        return (yield from self.next_lines(step, so_far, draws=self.draws))[0]

    def next_lines(self, step: str, so_far: str, *, draws: int, question: Question | None = None) -> Steps[list[Reply]]:
        ids, bare = self._ids(so_far, question), partial(self._bare, so_far, self.question)
        return self._generate(step, self.asker.model, ids, draws=draws, short=True, stops=["\n"], bare=bare)

    def weigh(self, step: str, so_far: str, options: Sequence[str]) -> Steps[list[float]]:
        """How likely each option is to come next in a reply to the question, as shares of them all."""
        return self._shares(step, [self._ids(so_far + option) for option in options], options)

    def token_chances(self, so_far: str, text: str, question: Question | None = None) -> Steps[list[tuple[int, float]]]:
        """The tokens that `text` adds to a reply, each with its probability."""
        whole = self._ids(f"{so_far} {text}".strip(), question)
        given = min(shared_length(self._ids(so_far, question), whole), len(whole) - 1)
        (logprobs,) = yield [Score(self.asker.model, (whole[:given], whole[given:]))]
        self.record(Step("least_chance", f"{np.exp(logprobs.min()):.2f}", calls=1, tokens=len(whole)))
        return list(zip(whole[given:], np.exp(logprobs).tolist(), strict=True))

    @property
    def asked(self) -> str:
        return question_messages(self.question, self.asker.model.format.settings.passages)[-1]["content"]

    def _filled(self, prompt: str, fields: Mapping[str, str]) -> tuple[str, str, str]:
        """The step's name, the request, and the start of the reply. `prompt` is a prompt's name, or a template."""
        if prompt in self.prompts:
            step, template = prompt, self.prompts[prompt]
        elif prompt.isidentifier():
            raise InputError(f"There is no prompt `{prompt}`. {did_you_mean(prompt, self.prompts)}")
        else:
            step, template = "say", prompt
        return step, *fill(template, {"question": self.asked, **fields})

    def _chat(self, model: LanguageModel, request: str, *, critic: bool = False) -> list[Message]:
        chat = [] if critic else [message for message in self.question.history if message["role"] != "system"]
        # The recipe's own system message asks for short answers. A critic that a round trained expects it.
        if model.format.settings.system and not (critic and self.settings.critic in self.helpers.recipe.rounds):
            chat.insert(0, {"role": "system", "content": self.prompts["system"]})
        return [*chat, {"role": "user", "content": request}]

    def _ids(self, so_far: str, question: Question | None = None) -> Ids:
        if not so_far:  # a continuation would add the space that belongs to the first token
            return self.asker.prompts([question or self.question])[0]
        prompt, reply = self.asker.continuation(question or self.question, so_far, stop=False)
        return prompt + reply

    def _bare(self, so_far: str, question: Question) -> Ids:
        return self._ids(so_far, replace(question, passage=None))

    def _shares(self, step: str, whole: Sequence[Ids], options: Sequence[str]) -> Steps[list[float]]:
        shared = shared_length(min(whole), max(whole))
        scores = yield [Score(self.asker.model, (ids[:shared], ids[shared:])) for ids in whole]
        logprobs = np.array([tokens.sum() for tokens in scores], dtype=float)
        shares = np.exp(logprobs - np.logaddexp.reduce(logprobs))
        tokens = shared + sum(len(ids) - shared for ids in whole)
        self.record(Step(step, f"{options[shares.argmax()]} {shares.max():.2f}", calls=1, tokens=tokens))
        return shares.tolist()

    def _generate(
        self,
        step: str,
        model: LanguageModel,
        prompt: Ids,
        *,
        draws: int,
        short: bool,
        stops: Sequence[str] = (),
        bare: Callable[[], Ids] | None = None,
    ) -> Steps[list[Reply]]:
        """`bare` is given for an answer, to which any `sample.decoding` applies. It is the prompt with no passage."""
        usual = self.asker.settings
        changes = {
            "n": draws,
            "temperature": self.drawing.temperature or 1.0,
            "max_new_tokens": usual.max_new_tokens if short else self.settings.reasoning_tokens,
            "stop": [*usual.stop, *stops] if short else list(stops),
        }
        key = f"{self._question.id} {self.number} {len(self.trace)}"
        call = Generate(model, prompt, key, self.drawing.model_copy(update=changes))
        if bare and self.asker.decoder:
            call = replace(call, decoder=self.asker.decoder, bare=bare())
        (samples,) = yield [call]
        drawn = [replace(reply, count=1) for reply in samples.replies for _ in range(reply.count)]
        replies = drawn or [samples.greedy]
        weight = self.weight * relative_size(model, self.asker.model)
        self.trace += [Step(step, r.text, calls=1, tokens=len(prompt) + r.tokens, weight=weight) for r in replies]
        return replies


def _undeclared(method: str, need: str) -> InputError:
    return InputError(f"A way of answering that calls `{method}` must be declared with `@needs({need}=True)`.")
