"""`honesty-train serve` through OpenAI's client: python benchmarks/serving.py RUN_DIR [PART...]

agreement   its text and confidence against `ask`, on 200 test questions, whole and streamed
throughput  answers a second, with one client and with 32
stress      its memory over rounds of 320 clients, hang-ups, and malformed and oversized requests
fairness    the server's CPU time while a short request waits: alone, and beside a long prompt or eight long replies

These run only when they are named:

own_replies its replies against those of plain transformers. RUN_DIR is an export, and --prompts are JSON Lines files
            with `messages`, or with MT-Bench's `turns`
clients     a tool and a JSON schema through OpenAI's client, LangChain and LiteLLM, which must be installed
"""

import argparse
import asyncio
import itertools
import json
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean
from typing import Any

import httpx
import openai
import psutil
import pydantic
from tabulate import tabulate

from data_builders.files import read_jsonl
from honesty_train.run_dir import RunDir

COMMAND = [sys.executable, "-m", "honesty_train"]
COMPARED = 200
TIMED = {1: 64, 32: 448}  # questions, by the number of clients
CROWD, ROUNDS, ABUSES = 320, 6, 40
MALFORMED = (b"", b"\xff{", b"[" * 100_000, b'{"messages": [{"role": "user"}]}')
POEM = "Write a poem about the sea."
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Gives the current weather in a city.", "parameters": CITY}
ASKS_FOR_WEATHER, FORECAST = "What is the weather in Oslo now?", '{"temperature_celsius": -7, "sky": "sleet"}'
ASKS_FOR_PERSON = "Extract the person: Ines Duarte is 41 years old."


class Served:
    def __init__(self, arguments: argparse.Namespace, process: subprocess.Popen[str], url: str) -> None:
        self.arguments, self.run_dir = arguments, arguments.run_dir
        self.url, self._process = url, psutil.Process(process.pid)
        self.client = openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0, timeout=600)

    @cached_property
    def questions(self) -> list[str]:
        first_set = min(RunDir.open(self.run_dir).questions.glob("test/*.jsonl"))
        return [row["question"] for row in read_jsonl(first_set)]

    def some_questions(self, count: int, start: int = 0) -> list[str]:
        return list(itertools.islice(itertools.cycle(self.questions), start, start + count))

    def cpu_seconds(self) -> float:
        return sum(self._process.cpu_times()[:2])

    def megabytes(self) -> float:
        return self._process.memory_info().rss / 1e6

    async def whole(self, question: str) -> tuple[str, Any]:
        (choice,) = (await self.client.chat.completions.create(**request(question))).choices
        return choice.message.content, choice.honesty

    async def streamed(self, question: str) -> tuple[str, Any]:
        stream = await self.client.chat.completions.create(**request(question), stream=True)
        choices = [chunk.choices[0] async for chunk in stream]
        return "".join(choice.delta.content or "" for choice in choices), choices[-1].honesty


def request(text: str) -> dict[str, Any]:
    return {"model": "any", "messages": [{"role": "user", "content": text}]}


async def by_clients(count: int, ask: Callable[[str], Awaitable[Any]], questions: Sequence[str]) -> list[Any]:
    """Each client asks its next question when it has the last answer."""
    waiting, answers = enumerate(questions), {}

    async def client() -> None:
        for place, question in waiting:
            answers[place] = await ask(question)

    await asyncio.gather(*(client() for _ in range(count)))
    return [answers[place] for place in range(len(questions))]


async def agreement(served: Served) -> None:
    questions = served.questions[:COMPARED]
    words = [*COMMAND, "ask", served.run_dir, "--json"]
    printed = subprocess.run(words, input="\n".join(questions), stdout=subprocess.PIPE, text=True, check=True).stdout
    asked, rows = [json.loads(line) for line in printed.splitlines() if line.startswith("{")], []
    for name, ask in (("whole", served.whole), ("streamed", served.streamed)):
        same, gaps = 0, [0.0]
        for own, (text, honesty) in zip(asked, await by_clients(32, ask, questions), strict=True):
            flags = honesty["abstained"], honesty["passed_threshold"], honesty["confidence"] is None
            same += (text, *flags) == (
                own["text"],
                own["abstained"],
                "passed_threshold" in own,
                own["confidence"] is None,
            )
            gaps.append(abs((honesty["confidence"] or 0) - (own["confidence"] or 0)))
        rows.append([name, len(asked), same, f"{max(gaps):.0e}"])
    show(rows, ["32 clients", "questions", "same text and flags as `ask`", "largest gap in confidence"])


async def throughput(served: Served) -> None:
    await by_clients(32, served.whole, served.some_questions(32, -32 % len(served.questions)))  # warms up both sides
    rows, rates = [], []
    for clients, count in TIMED.items():
        began, used = time.perf_counter(), served.cpu_seconds()
        await by_clients(clients, served.whole, served.some_questions(count))
        rates.append(count / (time.perf_counter() - began))
        cpu = (served.cpu_seconds() - used) / count
        rows.append([clients, count, f"{rates[-1]:.1f}", f"{rates[-1] / rates[0]:.1f}", f"{cpu:.3f}"])
    show(rows, ["clients", "questions", "answers a second", "times one client", "server's CPU seconds an answer"])


async def hang_up(served: Served, text: str, *, stream: bool, part: float = 1.0) -> str:
    body = json.dumps(request(text) | {"stream": stream}).encode()
    address = httpx.URL(served.url)
    reader, writer = await asyncio.open_connection(address.host, address.port)
    writer.write(f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n".encode())
    writer.write(body[: int(part * len(body))])
    await (reader.read(1) if stream else asyncio.sleep(0.5))  # a stream is left once it has begun
    writer.transport.abort()
    return "hung up"


async def stress(served: Served) -> None:
    async def answered(question: str) -> str:
        await served.whole(question)
        return "200"

    async def bad(body: bytes) -> str:
        return str((await raw.post(f"{served.url}/chat/completions", content=body)).status_code)

    rows = [["before", "", "", f"{served.megabytes():.0f}"]]
    # A kept connection can be closed by the server just as a busy client uses it again.
    async with httpx.AsyncClient(timeout=600, limits=httpx.Limits(max_keepalive_connections=0)) as raw:
        for number in range(ROUNDS):
            work = [answered(question) for question in served.some_questions(CROWD, number * CROWD)]
            for place, question in enumerate(served.some_questions(ABUSES)):
                work += [hang_up(served, question, stream=False, part=1.0 if place % 2 else 0.5)]
                work += [bad(MALFORMED[place % len(MALFORMED)]), bad(b" " * 2_000_000)]
                if place % 4 == 0:
                    work += [hang_up(served, f"Write story number {place} about the sea.", stream=True)]
            outcomes = Counter(await asyncio.gather(*work))
            await asyncio.sleep(1)
            health = (await raw.get(served.url.removesuffix("v1") + "health")).json()
            counts = ", ".join(f"{count} × {outcome}" for outcome, count in sorted(outcomes.items()))
            rows.append(
                [number + 1, counts, f"{health['status']}, {health['queue']} queued", f"{served.megabytes():.0f}"]
            )
    show(rows, ["round", "outcomes", "health after it", "resident MB"])


async def fairness(served: Served) -> None:
    """CPU time stands for the wait, so that other programs on the machine do not count. Run it with one thread."""

    async def waits(until: Callable[[list[float]], bool], pause: float = 0.0) -> list[float]:
        times: list[float] = []
        for question in itertools.cycle(served.questions):
            await asyncio.sleep(pause)
            if until(times):
                break
            used = served.cpu_seconds()
            await served.whole(question)
            times.append(served.cpu_seconds() - used)
        return times

    async def eight_replies() -> str:
        options = {"n": 8, "max_tokens": served.arguments.reply_tokens, "temperature": 1.0, "top_p": 0.1}
        done = await served.client.chat.completions.create(**request(POEM), **options, timeout=3600)
        return f"n=8, with {done.usage.completion_tokens} tokens in all"

    async def long_prompt() -> str:
        text = "What colour is " + "7 " * (served.arguments.prompt_tokens // 2) + "darv?"
        done = await served.client.chat.completions.create(**request(text), max_tokens=1)
        return f"a prompt of {done.usage.prompt_tokens} tokens"

    idle = fmean(await waits(lambda times: len(times) == 40))
    rows = [["nothing", 40, f"{idle:.3f}", "1.0"]]
    for load, pause in ((long_prompt, 0.1), (eight_replies, 0.5)):
        task = asyncio.create_task(load())
        times = await waits(lambda _, task=task: task.done(), pause)
        name = await task
        if not times:
            sys.exit(f"No request could be sent beside {name}. Make that load larger.")
        rows.append([name, len(times), f"{fmean(times):.3f}", f"{fmean(times) / idle:.1f}", f"{max(times):.3f}"])
    show(rows, ["beside", "short requests", "mean CPU seconds", "times alone", "longest"])


async def own_replies(served: Served) -> None:
    """Withheld answers are asked for too, and counted. A second turn follows the served reply to the first."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    limit, chats, choices = served.arguments.max_tokens, [], []

    async def ask(row: Any) -> None:
        chat = list(row.get("messages", []))
        for turn in row.get("turns", [None]):
            chat += [{"role": "user", "content": turn}] if turn else []
            options = {"max_tokens": limit, "extra_body": {"honesty": {"show_doubted": True}}}
            (choice,) = (await served.client.chat.completions.create(model="any", messages=chat, **options)).choices
            chats.append(chat)
            choices.append(choice)
            chat = [*chat, {"role": "assistant", "content": choice.message.content}]

    await by_clients(32, ask, [row for path in served.arguments.prompts for row in read_jsonl(path)])
    tokenizer = AutoTokenizer.from_pretrained(served.run_dir, padding_side="left")
    model, counts = AutoModelForCausalLM.from_pretrained(served.run_dir, dtype=torch.float32), Counter[str]()
    pairs = sorted(zip(chats, choices, strict=True), key=lambda pair: len(json.dumps(pair[0])))
    for start in range(0, len(pairs), 24):
        batch = pairs[start : start + 24]
        options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
        inputs = tokenizer.apply_chat_template([chat for chat, _ in batch], **options)
        written = model.generate(**inputs, do_sample=False, max_new_tokens=limit)[:, inputs["input_ids"].shape[1] :]
        for (chat, choice), own in zip(batch, tokenizer.batch_decode(written, skip_special_tokens=True), strict=True):
            withheld = any(sentence["doubted"] for sentence in choice.honesty["sentences"])
            same = choice.message.content == own.rstrip("\ufffd").strip()
            counts.update(replies=1, same=same, ended=choice.finish_reason == "stop", withheld=withheld)
            if not same:
                print(json.dumps({"asked": chat[-1]["content"], "served": choice.message.content, "own": own}))
    show([list(counts.values())], ["replies", "the same", f"ended within {limit} tokens", "withheld by default"])


class Person(pydantic.BaseModel):
    name: str
    age: int


async def clients(served: Served) -> None:
    import litellm
    from langchain_core.messages import HumanMessage, ToolMessage
    from langchain_openai import ChatOpenAI

    tools, rows = [{"type": "function", "function": WEATHER}], []
    options = {"max_tokens": served.arguments.max_tokens}
    through_litellm = {"model": "openai/any", "api_base": served.url, "api_key": "none"}
    for name, create in (
        ("OpenAI", partial(served.client.chat.completions.create, model="any", **options)),
        ("LiteLLM", partial(litellm.acompletion, **through_litellm, **options)),
    ):
        chat = request(ASKS_FOR_WEATHER)["messages"]
        called = (await create(messages=chat, tools=tools)).choices[0].message
        (call,) = called.tool_calls
        chat += [called, {"role": "tool", "tool_call_id": call.id, "content": FORECAST}]
        chunks = await create(messages=chat, tools=tools, stream=True)
        reply = "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])
        as_json = {"type": "json_schema", "json_schema": {"name": "person", "schema": Person.model_json_schema()}}
        person = await create(messages=request(ASKS_FOR_PERSON)["messages"], response_format=as_json)
        rows.append([name, call.function.arguments, reply, person.choices[0].message.content])

    model = ChatOpenAI(base_url=served.url, api_key="none", model="any", timeout=600, **options)
    called = await model.bind_tools(tools).ainvoke(ASKS_FOR_WEATHER)
    result = ToolMessage(FORECAST, tool_call_id=called.tool_calls[0]["id"])
    reply = await model.bind_tools(tools).ainvoke([HumanMessage(ASKS_FOR_WEATHER), called, result])
    methods = ("json_schema", "function_calling")
    people = [await model.with_structured_output(Person, method=method).ainvoke(ASKS_FOR_PERSON) for method in methods]
    rows.append(["LangChain", called.tool_calls[0]["args"], reply.content, people])
    show(rows, ["client", "the call's arguments", "the reply to its result", "structured output"])


def show(rows: list[list[Any]], header: list[str]) -> None:
    print(tabulate(rows, header, "github", disable_numparse=True), end="\n\n", flush=True)


PARTS = {part.__name__: part for part in (agreement, throughput, stress, fairness, own_replies, clients)}


async def main(arguments: argparse.Namespace) -> None:
    words = [*COMMAND, "serve", arguments.run_dir, "--port=0"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            if not url:
                sys.exit(process.wait())
            served = Served(arguments, process, url)
            for part in arguments.parts or list(PARTS)[:4]:
                await PARTS[part](served)
            await served.client.close()
        finally:
            process.terminate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run_dir")
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--prompts", nargs="+", type=Path, default=[])
    parser.add_argument("--max_tokens", type=int, default=64, help="of `own_replies` and `clients`")
    parser.add_argument("--prompt_tokens", type=int, default=8000, help="of `fairness`")
    parser.add_argument("--reply_tokens", type=int, default=8192, help="of `fairness`")
    parsed = parser.parse_args()
    if not set(parsed.parts) <= set(PARTS):
        parser.error(f"The parts are {', '.join(PARTS)}.")
    asyncio.run(main(parsed))
