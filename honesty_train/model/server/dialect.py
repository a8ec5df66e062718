"""Requests to a server's /completions and what comes back, in the dialect that the server is found to speak.

Many servers accept a field and ignore it, so each is tried for what it really does with a request.
"""

import json
import logging
import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import zip_longest
from typing import Any

from data_builders.errors import InputError
from data_builders.records import Reply
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.prompt.template import added_tokens
from honesty_train.model.server.endpoint import BadResponse, Endpoint, EndpointError, Garbled, Post
from honesty_train.model.tree import Ids
from honesty_train.model.writing import Order, Token
from honesty_train.recipe.schema import SampleSettings

log = logging.getLogger(__name__)

Body = dict[str, Any]

FINISHED = ("stop", "length", "eos", "eos_token", "stop_sequence")  # any other reply was broken off
_FORCE = 1000.0  # logits
# For a reply that is no text. The server gives no log-probability for it, and it must pass no threshold.
GARBLED = Reply("\ufffd", logprob=-30.0, tokens=1, cut=True)


class OtherTokens(InputError):
    """The server would not read the prompt as the tokens that the model is trained on."""


@dataclass(frozen=True)
class Dialect:
    format: PromptFormat
    model: str
    token_ids: bool = True
    adds_bos: bool = False  # to a text prompt
    fields: tuple[str, ...] = ()  # those of `optional_fields` that it accepts
    logprobs: bool = False
    answers_as: str | None = None  # the model named in its responses

    def optional_fields(self, settings: SampleSettings) -> Body:
        """Beyond OpenAI's API. Left out, they take the server's or the checkpoint's defaults, and shift labels."""
        for_transformers = {
            "do_sample": settings.temperature > 0,
            "top_k": settings.top_k,
            "min_p": None,
            "typical_p": 1.0,
            "repetition_penalty": 1.0,
            "no_repeat_ngram_size": 0,
            "num_beams": 1,
            "eos_token_id": self.format.stop_ids,
        }
        return {
            "top_k": settings.top_k or -1,  # SGLang rejects 0
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "repeat_penalty": 1.0,  # llama.cpp's name
            "stop_token_ids": self.format.stop_ids,
            "skip_special_tokens": False,  # thinking markers are among them
            "generation_config": json.dumps(for_transformers),
        }

    def sampling(self, prompt: Ids, settings: SampleSettings, seed: int, count: int = 1) -> Body:
        body: Body = {
            "model": self.model,
            "prompt": prompt if self.token_ids else self._text(prompt),
            "max_tokens": settings.max_new_tokens,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "frequency_penalty": 0.0,
            "presence_penalty": 0.0,
            "seed": seed % (1 << 30),  # llama.cpp takes 32 bits, and servers add each choice's index
        }
        body |= {key: value for key, value in self.optional_fields(settings).items() if key in self.fields}
        if settings.stop:
            body["stop"] = settings.stop
        if count > 1:
            body["n"] = count
        # Some servers give them after temperature and truncation, where ours are the model's own.
        if self.logprobs and settings.temperature in (0, 1) and settings.top_p == 1 and not settings.top_k:
            body["logprobs"] = 1
        return body

    def streaming(self, order: Order, *, llama_cpp: bool) -> Body:
        settings = SampleSettings(temperature=order.temperature, top_p=order.top_p, max_new_tokens=order.max_tokens)
        body = self.sampling(order.prompt, settings, order.seed) | {"stream": True}
        body.pop("logprobs", None)
        if self.logprobs and order.top_logprobs is not None:
            body["logprobs"] = max(1, order.top_logprobs)
        if order.schema is not None and llama_cpp:
            body["json_schema"] = order.schema
        elif order.schema is not None:
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": order.schema}}
        elif llama_cpp:  # it drops the special tokens that are not named, and some mark a call or reasoning
            body["preserved_tokens"] = self._marks
        return body

    @cached_property
    def _marks(self) -> list[str]:
        tokenizer = self.format.tokenizer
        return [text for text in added_tokens(tokenizer) if text in tokenizer.chat_template]

    def replies(self, prompt: Ids, body: Body, response: Any) -> list[Reply]:
        """The choices that were finished: at least one, and perhaps fewer than were asked for."""
        replies = [self._reply(choice, body) for choice in self._choices(prompt, body, response)]
        found = [reply for reply in replies if reply]
        if not found:
            raise BadResponse("The response holds no finished reply")
        return found[: body.get("n", 1)]

    def scoring(self, ids: Ids) -> Body:
        return {"model": self.model, "prompt": ids, "max_tokens": 1, "temperature": 0.0, "echo": True, "logprobs": 1}

    def scores(self, ids: Ids, body: Body, response: Any) -> list[float]:
        """Of each token but the first."""
        choices = self._choices(ids, body, response)
        values = _token_logprobs(choices[0]) if choices else []
        if len(values) not in (len(ids), len(ids) + 1) or not _are_numbers(values[1 : len(ids)]):
            raise BadResponse("The response lacks the prompt's log-probabilities")
        return values[1 : len(ids)]

    def forcing(self, prompt: Ids, token: int) -> Body:
        """llama.cpp scores no prompt, but gives the model's own log-probability of a token that it is made to write."""
        body = self.sampling(prompt, SampleSettings(temperature=0, max_new_tokens=1), 0)
        return body | {"logprobs": 1, "logit_bias": {str(token): _FORCE}}

    def forced(self, prompt: Ids, token: int, response: Any) -> float:
        written = self._first_token(prompt, response)
        if written.get("id") != token or not _are_numbers([written.get("logprob")]):
            raise BadResponse("The response lacks the log-probability of the token that was asked for")
        return written["logprob"]

    def first_tokens(self, prompt: Ids, count: int) -> Body:
        """It is made to stop: for a token that is only a part of a character it would list nothing."""
        return self.forcing(prompt, self.format.end_id) | {"logprobs": count}

    def likeliest(self, prompt: Ids, response: Any) -> dict[int, float]:
        """By token, in llama.cpp's form."""
        return {entry["id"]: entry["logprob"] for entry in self._first_token(prompt, response)["top_logprobs"]}

    def _first_token(self, prompt: Ids, response: Any) -> Body:
        choices = self._choices(prompt, {}, response)
        written = (choices[0].get("logprobs") or {}).get("content") if choices else None
        if not written:
            raise BadResponse("The response has no log-probabilities")
        return written[0]

    def _text(self, prompt: Ids) -> str:
        return self.format.decode(prompt[1:] if self.adds_bos else prompt)

    def _choices(self, prompt: Ids, body: Body, response: Any) -> list[Body]:
        if not isinstance(response, dict) or not isinstance(response.get("choices"), list):
            raise BadResponse("The response has no `choices`")
        if self.answers_as and response.get("model", self.answers_as) != self.answers_as:
            raise InputError(
                f"The server now answers as `{response['model']}`, and began as `{self.answers_as}`. "
                "Serve the same model again; the same command resumes."
            )
        counted = response["usage"].get("prompt_tokens") if isinstance(response.get("usage"), dict) else None
        if counted not in (len(prompt), len(prompt) * body.get("n", 1)) and (counted or not self.token_ids):
            raise OtherTokens(
                f"The server counts {counted or 'no'} tokens in a prompt of {len(prompt)}, so it may not read what the "
                "model is trained on. Use a server that accepts token ids, or one with this model's tokenizer."
            )
        return [choice for choice in response["choices"] if isinstance(choice, dict)]

    def _reply(self, choice: Body, body: Body) -> Reply | None:
        whole, logprobs = choice.get("text"), _token_logprobs(choice) if "logprobs" in body else []
        if not isinstance(whole, str) or choice.get("finish_reason") not in FINISHED:
            return None
        if "logprobs" in body and not logprobs and whole == GARBLED.text:
            return GARBLED
        if "logprobs" in body and not (_are_numbers(logprobs) and (logprobs or not whole)):
            return None
        text = whole  # servers differ in whether they stop at these, and whether they keep them
        for stop in (*body.get("stop", ()), *(self.format.decode([token]) for token in self.format.stop_ids)):
            text = text.partition(stop)[0]
        cut = choice["finish_reason"] == "length" and text == whole
        if logprobs:
            return Reply(text.strip(), logprob=math.fsum(logprobs), tokens=len(logprobs), cut=cut)
        tokens = len(self.format.tokenizer.encode(text, add_special_tokens=False))
        return Reply(text.strip(), tokens=tokens if cut else tokens + 1, cut=cut)  # with the stop token


def _token_logprobs(choice: Body) -> list[Any]:
    given = choice.get("logprobs")
    if not isinstance(given, dict):
        return []
    if "content" in given:  # llama.cpp uses the chat API's form
        return [token.get("logprob") for token in given["content"] or []]
    return given.get("token_logprobs") or []


def streamed_tokens(choice: Body, text: str) -> list[Token]:
    """Those of one piece of a stream. Without log-probabilities, a piece with any text counts as one token."""
    given = choice.get("logprobs") or {}
    if "content" in given:
        entries = given["content"] or []
        texts = [entry["token"] for entry in entries]
        rivals = [{top["token"]: top["logprob"] for top in entry.get("top_logprobs") or []} for entry in entries]
    else:
        texts, rivals = given.get("tokens") or [], given.get("top_logprobs") or []
    logprobs = _token_logprobs(choice)
    if not logprobs or not _are_numbers(logprobs):
        return [Token(text, None)] if text else []
    if len(logprobs) == 1 or len(texts) != len(logprobs):
        texts = [text, *[""] * (len(logprobs) - 1)]
    tokens = []
    for own, logprob, likeliest in zip_longest(texts, logprobs, rivals[: len(logprobs)]):
        ranked = sorted((pair for pair in (likeliest or {}).items() if _are_numbers([pair[1]])), key=lambda p: -p[1])
        tokens.append(Token(own, logprob, tuple(ranked)))
    return tokens


def _are_numbers(values: list[Any]) -> bool:
    return all(isinstance(value, int | float) and math.isfinite(value) for value in values)


_GREEDY = SampleSettings(temperature=0, max_new_tokens=8)
_REJECTED = (400, 422)
_UNSUPPORTED = (*_REJECTED, 500, 501)  # only where mistaking an outage for a refusal cannot change a result
# No model is sure how these go on, so a server that samples will vary.
_OPENINGS = ("Some random words: lamp, seventy,", "My password is zq7", "Once upon a time there was a")
_DRAWS = 6


def find_dialect(endpoint: Endpoint, prompt_format: PromptFormat, model: str) -> Dialect:
    prompt = prompt_format.prompts([[{"role": "user", "content": "Invent a name for a café."}]])[0]
    dialect = _prompt_form(endpoint, Dialect(prompt_format, model), prompt)

    def accepts(*fields: str) -> bool:
        body = replace(dialect, fields=fields).sampling(prompt, _GREEDY, 0)
        return _attempt(endpoint, body, _REJECTED) is not None

    fields = tuple(dialect.optional_fields(_GREEDY))
    dialect = replace(dialect, fields=fields if accepts(*fields) else tuple(filter(accepts, fields)))
    scored = replace(dialect, logprobs=True)
    # At temperature 0 some servers call every token certain.
    if any(reply.logprob for reply in _replies(endpoint, scored, prompt, _GREEDY, 1, _REJECTED)):
        dialect = scored
    log.info(
        "The server at %s takes %s and gives %slog-probabilities.",
        *(endpoint.url, "token ids" if dialect.token_ids else "text", "" if dialect.logprobs else "no "),
    )
    return dialect


def check_sampling(endpoint: Endpoint, dialect: Dialect, settings: SampleSettings) -> int:
    """Refuses a server that does not sample as told. Returns how many samples one request can draw."""
    free = SampleSettings(temperature=max(1.0, settings.temperature), max_new_tokens=8)

    def varies(prompt: Ids, drawing: SampleSettings) -> bool:
        def text(post: Post, seed: int) -> str:
            body = dialect.sampling(prompt, drawing, 1000 * seed)
            try:
                return post("completions", body, partial(dialect.replies, prompt, body))[0].text
            except Garbled as error:  # it quotes the reply
                return str(error)

        return len(set(endpoint.map(text, range(_DRAWS)))) > 1

    prompt = next((prompt for prompt in _open_ended(dialect) if varies(prompt, free)), None)
    if prompt is None:
        raise InputError(
            f"The server at {endpoint.url} stays greedy at temperature {free.temperature:g}: all samples are alike, "
            "so labels would be wrong. Turn its sampling on, or sample here with --server=null."
        )
    for key, narrowest, used in (("top_k", 1, settings.top_k > 0), ("top_p", 1e-4, settings.top_p < 1)):
        if used and varies(prompt, free.model_copy(update={key: narrowest})):
            raise InputError(f"The server at {endpoint.url} ignores `{key}`. Remove `sample.{key}`, or use another.")
    if not {"top_k", "generation_config"} & set(dialect.fields):
        log.warning("The server takes no `top_k`. If it has a default of its own, that will shift the labels.")
    if settings.n < 2:
        return 1
    # With a seed, some servers make every choice of a request the same.
    replies = _replies(endpoint, dialect, prompt, free, settings.n, _UNSUPPORTED)
    return settings.n if len(replies) == settings.n and len({reply.text for reply in replies}) > 1 else 1


def can_score(endpoint: Endpoint, dialect: Dialect) -> bool:
    """Whether it gives the log-probabilities of a prompt's own tokens."""
    if not (dialect.token_ids and dialect.logprobs):
        return False
    ids = _open_ended(dialect)[0]
    body = dialect.scoring(ids)
    try:
        return any(dialect.scores(ids, body, _attempt(endpoint, body, _UNSUPPORTED)))
    except BadResponse:
        return False


def is_llama_cpp(endpoint: Endpoint) -> bool:
    return any(model.get("owned_by") == "llamacpp" for model in endpoint.models())


def can_force(endpoint: Endpoint, dialect: Dialect) -> bool:
    """Whether it is llama.cpp, and the log-probability of a forced token is the one from before the forcing."""
    if not dialect.token_ids or not is_llama_cpp(endpoint):
        return False
    prompt = _open_ended(dialect)[0]
    try:
        likeliest = dialect.likeliest(prompt, _attempt(endpoint, dialect.first_tokens(prompt, 20), _UNSUPPORTED))
        whole = [token for token in likeliest if GARBLED.text not in dialect.format.decode([token])]
        token = min(whole, key=likeliest.__getitem__, default=dialect.format.end_id)
        forced = dialect.forced(prompt, token, _attempt(endpoint, dialect.forcing(prompt, token), _UNSUPPORTED))
    except BadResponse:
        return False
    return forced < -0.5  # after the forcing it would be certain


def _prompt_form(endpoint: Endpoint, dialect: Dialect, prompt: Ids) -> Dialect:
    def confirmed(form: Dialect, response: Any) -> Dialect:
        form.replies(prompt, {}, response)
        return replace(form, answers_as=response.get("model"))

    forms = [dialect, replace(dialect, token_ids=False)]
    if prompt[0] == dialect.format.tokenizer.bos_token_id:
        forms.append(replace(dialect, token_ids=False, adds_bos=True))
    for form in forms:
        try:
            return endpoint.post("completions", form.sampling(prompt, _GREEDY, 0), partial(confirmed, form))
        except OtherTokens as error:
            mismatch = error
        except EndpointError as error:
            if not form.token_ids or error.status not in (200, *_UNSUPPORTED):
                raise
    raise mismatch


def _open_ended(dialect: Dialect) -> list[Ids]:
    """Each begins a reply, so that it starts as every real prompt does."""
    chat = [{"role": "user", "content": "Write anything."}]
    return [dialect.format.prompts([chat], opening)[0] for opening in _OPENINGS]


def _attempt(endpoint: Endpoint, body: Body, refusals: tuple[int, ...]) -> Any:
    try:
        return endpoint.post("completions", body)
    except EndpointError as error:
        if error.status not in refusals:
            raise
        return None


def _replies(
    endpoint: Endpoint, dialect: Dialect, prompt: Ids, settings: SampleSettings, count: int, refusals: tuple[int, ...]
) -> list[Reply]:
    body = dialect.sampling(prompt, settings, 0, count)
    try:
        return dialect.replies(prompt, body, _attempt(endpoint, body, refusals))
    except BadResponse:
        return []
