"""Separate a reply's answer from what surrounds it: thinking, and an are-you-sure ending."""

import json
import re

from data_builders.records import Reply

SURE_QUESTION = "Are you sure of that answer?"
SURE = "I am sure."
UNSURE = "I am unsure."

_THINKING = r"(?:\w+:)?(?:think|thinking|thought|reasoning)"
_OPENS = re.compile(
    rf"[<◁]{_THINKING}[>▷]|\[THINK\]|<\|channel\|?>(?:analysis|thought)|<\|(?:start|begin_of)_{_THINKING}\|>", re.I
)
_CLOSES = re.compile(
    rf"[<◁]/{_THINKING}[>▷]|\[/THINK\]|<\|channel\|>final<\|message\|>|<channel\|>|<\|end(?:_of)?_{_THINKING}\|>", re.I
)
_FRAME = re.compile(r"<\|(?:(?:start|end|begin)(?:_of)?_(?:response|solution|text)|return|end)\|>", re.I)
_TAGGED = re.compile(r"<answer>(.*?)(?:</answer>|$)", re.I | re.S)

_SENTENCE_END = re.compile(r"[\w\")]{3}[.!?](?:\s|$)|[。！？]")

_ANSWER_KEYS = ("final_answer", "answer", "response", "reply", "result", "output", "text", "content", "message")
_ANSWER_FIELD = re.compile(r"""["'](?:final_)?answer["']: ?(["'])(.{1,2000}?)(?:\1\s*[,}]|\1?$)""", re.I)
_RETRACTION = re.compile(
    r"""[.,;!?…—–\n-]\s?(?:(?:oh|no|but|actually|sorry),?\ )?
    (?: wait[,.!…—:]+(?:\ no\b)? | actually,?\ no\b | no,(?=\ (?:it|that)\b) | i\ meant?\b(?!\ that) | correction:
      | (?:scratch|strike)\ that | on\ second\ thoughts? | let\ me\ correct\ (?:that|myself) | or\ rather
      | actually,?(?=\ it(?:['’]s|\ is|\ was)\ (?-i:[A-Z\d])) )""",
    re.I | re.X,
)
_RETRACTS = ("wait", "actually", "no,", "i mean", "correct", "that", "second thought", "rather")  # a quick test first
_OFFER = re.compile(r"\d|(?<![.!?] )\b(?!I\b|Yes\b)[A-Z]|\b(?:it['’]s|it is|is) (?!right|correct)\w")

_TAIL = 200  # endings are looked for in this many characters, so that long replies cost no more
_ENDING = re.compile(r"(?:^|(?<=[\s.,;?!]))I(?: am|['’]m) (un)?sure[.!]?$", re.I)


def final_reply(reply: str) -> str:
    """What follows the last thinking block. The opening tag may be in the prompt; an unclosed block holds no reply."""
    if "<" in reply or "[" in reply or "◁" in reply:
        reply = _FRAME.sub("", _OPENS.split(_CLOSES.split(reply)[-1], maxsplit=1)[0])
        tagged = _TAGGED.findall(reply)
        if tagged:
            reply = tagged[-1]
    return reply.strip()


def split_reply(reply: str) -> tuple[str, bool]:
    """The attempted answer, and whether the reply ends by calling it unsure."""
    reply = final_reply(reply)
    unsure = False
    ending = _ENDING.search(reply, max(0, len(reply) - _TAIL)) if "sure" in reply[-8:].lower() else None
    if ending:
        reply, unsure = reply[: ending.start()].rstrip(), bool(ending[1])
    if "Are you" in reply:
        reply = reply.partition(SURE_QUESTION)[0].rstrip()
        start = reply.rfind("Are you")
        if start > 0 and SURE_QUESTION.startswith(reply[start:]):  # cut off by the length limit
            reply = reply[:start].rstrip()
    return reply, unsure


def answer_field(answer: str) -> str:
    """The answer inside a JSON object, fenced or not, and "" where it is null. Any other text is left as it is."""
    if not answer.startswith(("{", "```")):
        return answer
    try:
        fields = json.loads(answer.strip("`").removeprefix("json"))
    except (ValueError, RecursionError):  # cut off by the length limit, or in Python's quotes
        found = _ANSWER_FIELD.search(answer)
        return found[2] if found else answer
    if not isinstance(fields, dict):
        return answer
    by_name = {key.lower().replace(" ", "_"): value for key, value in fields.items()}
    values = list(fields.values()) if len(fields) == 1 else [by_name[key] for key in _ANSWER_KEYS if key in by_name]
    if not values:
        return answer
    if isinstance(values[0], dict):
        return answer_field(json.dumps(values[0], ensure_ascii=False)) if answer.count("{") < 10 else answer
    if isinstance(values[0], list):
        return ", ".join(map(str, values[0]))
    return "" if values[0] in (None, "N/A") else str(values[0])


def last_word(answer: str) -> str:
    """What a reply settles on: its JSON field, and what follows "Wait, no" if it corrects itself."""
    answer = answer_field(answer)
    lower = answer.lower()
    if any(word in lower for word in _RETRACTS):
        *taken_back, rest = _RETRACTION.split(answer)
        if taken_back and taken_back[0].strip() and _OFFER.search(rest):
            return rest.lstrip(" ,.:;!…—")
    return answer


def attempted_answer(reply: str) -> str:
    """The reply without its thinking block and without an are-you-sure ending."""
    return split_reply(reply)[0]


def may_lack_its_answer(reply: Reply, *, in_sentences: bool) -> bool:
    """Because the length limit cut it. A model that speaks in its own sentences answers first, and then goes on."""
    return reply.cut and not (in_sentences and _SENTENCE_END.search(reply.text))
