"""A judge that writes its reply out, loaded here or behind an OpenAI-compatible server. Its replies are kept."""

import json
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from data_builders.errors import InputError
from data_builders.plugins import needs, resolve
from data_builders.records import stable_hash
from honesty_train.judges.language_model import content_of, digest_of, weights_stamp
from honesty_train.judges.loading import load_judge
from honesty_train.judges.verdict_cache import VerdictCache
from honesty_train.recipe.schema import PromptSettings, SampleSettings

CHUNK = 128  # replies are saved this often
RESULT = "[RESULT]"


@needs(models=lambda options: [] if options["url"] else [options["model"]])
class WritingJudge:
    def __init__(
        self,
        cache_dir: Path | None = None,
        *,
        model: str,
        url: str | None = None,
        api_key_env: str | None = None,
        concurrency: int = 8,
        max_new_tokens: int = 256,
    ) -> None:
        self.model, self.max_new_tokens, self.endpoint = model, max_new_tokens, None
        if url is not None:
            from honesty_train.model.server.endpoint import Endpoint  # httpx is slow to import

            self.endpoint = Endpoint(url, api_key_env, concurrency)
        identity = stable_hash(model, url, max_new_tokens, *weights_stamp(model))
        self.cache: VerdictCache[str] = VerdictCache(cache_dir and cache_dir / f"writer-{identity:016x}", allowed=None)

    def write(
        self, requests: Sequence[str], read: Callable[[str], Any] | None = None, results: Sequence[str] = ()
    ) -> list[str]:
        """Greedy replies. Where `read` finds no verdict, a local model must end with the likeliest of `results`."""
        self.cache.refresh()
        new = [request for request in dict.fromkeys(requests) if digest_of(request) not in self.cache.verdicts]
        for start in range(0, len(new), CHUNK):
            chunk = new[start : start + CHUNK]
            said = self._ask_server(chunk) if self.endpoint else self._ask_local(chunk, read, results)
            readable = {digest_of(asked): t for asked, t in zip(chunk, said, strict=True) if not read or read(t)}
            self.cache.add(readable)
            if len(readable) < len(chunk):
                text = next(t for asked, t in zip(chunk, said, strict=True) if digest_of(asked) not in readable)
                shown = self.endpoint.without_key(text) if self.endpoint else text
                raise InputError(
                    f"The judge `{self.model}` did not end with {RESULT} and one of {', '.join(results)}: it said "
                    f"{shown[-200:]!r}. Raise its `max_new_tokens`, or use a stronger model."
                )
        return [self.cache.verdicts[digest_of(request)] for request in requests]

    def chances(self, requests: Sequence[str], read: Callable[[str], Any], results: Sequence[str]) -> list[list[float]]:
        """How likely each of `results` is after the judge's feedback. A server's own verdict counts as certain."""
        if self.endpoint:
            said = self.write(requests, read, results)
            return [[float(read(text) == result) for result in results] for text in said]
        self.cache.refresh()
        keys = {request: digest_of(f"chances of {results}: {request}") for request in requests}
        new = [request for request, key in keys.items() if key not in self.cache.verdicts]
        for start in range(0, len(new), CHUNK):
            chunk = new[start : start + CHUNK]
            # Only a last result is the judge's own. An earlier one may be quoted from the reply.
            feedback = [t.rpartition(RESULT)[0] if RESULT in t and read(t) else t for t in self._generate(chunk)]
            found = self._weigh(chunk, feedback, results)
            self.cache.add({keys[request]: json.dumps(own) for request, own in zip(chunk, found, strict=True)})
        return [json.loads(self.cache.verdicts[keys[request]]) for request in requests]

    def _ask_server(self, requests: Sequence[str]) -> list[str]:
        assert self.endpoint is not None
        keys = {"model": self.model, "temperature": 0, "max_tokens": self.max_new_tokens}
        bodies = [keys | {"messages": [{"role": "user", "content": request}]} for request in requests]
        return list(map(content_of, self.endpoint.post_many("chat/completions", bodies)))

    def use(self, model: Any) -> None:
        """A model that is loaded already, in place of loading one by its name."""
        self.__dict__["_local"] = model

    @cached_property
    def _local(self) -> Any:
        from honesty_train.model.local import LocalModel
        from honesty_train.model.prompt import PromptFormat

        model, tokenizer = load_judge(self.model, "AutoModelForCausalLM")
        if tokenizer.chat_template is None:
            raise InputError(f"The judge `{self.model}` has no chat template. Name an instruction-tuned model.")
        return LocalModel(model, PromptFormat(tokenizer, PromptSettings()))

    def _ask_local(
        self, requests: Sequence[str], read: Callable[[str], Any] | None, results: Sequence[str]
    ) -> list[str]:
        said = self._generate(requests)
        unread = [place for place, text in enumerate(said) if read and not read(text)]
        weighed = self._weigh([requests[place] for place in unread], [said[place] for place in unread], results)
        for place, chances in zip(unread, weighed, strict=True):
            said[place] = _ended(said[place], results[chances.index(max(chances))])
        return said

    def _generate(self, requests: Sequence[str]) -> list[str]:
        prompts = self._local.format.prompts([_chat(request) for request in requests])
        settings = SampleSettings(n=0, max_new_tokens=self.max_new_tokens)
        return [samples.greedy.text for samples in self._local.generate(prompts, requests, settings, 0)]

    def _weigh(self, requests: Sequence[str], feedback: Sequence[str], results: Sequence[str]) -> list[list[float]]:
        from scipy.special import softmax

        from honesty_train.model.tree import shared_length

        pairs = []
        for request, text in zip(requests, feedback, strict=True):
            ended = [self._local.format.prompt_and_reply(_chat(request), _ended(text, r), stop=False) for r in results]
            whole = [prompt + reply for prompt, reply in ended]
            # Scoring what they share would only add rounding noise.
            shared = shared_length(min(whole), max(whole))
            pairs += [(ids[:shared], ids[shared:]) for ids in whole]
        scores = iter(self._local.logprobs(pairs) if pairs else ())
        return [softmax([float(next(scores).sum()) for _ in results]).tolist() for _ in requests]


def _chat(request: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": request}]


def _ended(feedback: str, result: str) -> str:
    return f"{feedback.removesuffix(RESULT).rstrip()} {RESULT} {result}".strip()


def make_writer(options: dict[str, Any], cache_dir: Path | None) -> WritingJudge:
    return resolve(options | {"name": "teacher"}, {"teacher": WritingJudge}, "model")(cache_dir)
