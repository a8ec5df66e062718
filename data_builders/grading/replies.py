"""Separate a reply's answer from what surrounds it: thinking, an are-you-sure ending, and a stated confidence."""

import json
import re

from data_builders.doubt import whole_sentences
from data_builders.grading.statements import is_small_talk
from data_builders.records import Reply

SURE_QUESTION = "Are you sure of that answer?"
SURE = "I am sure."
UNSURE = "I am unsure."
# Its first word is one token, and one that seldom begins a sentence otherwise.
DOUBT = "Mind you, I'm not sure about that."
ENOUGH = "Beyond that, I'm not sure of the details."  # it ends a paragraph, and takes nothing back

_THINKING = r"(?:\w+:)?(?:think|thinking|thought|reasoning)"
_OPENS = re.compile(
    rf"[<◁]{_THINKING}[>▷]|\[THINK\]|<\|channel\|?>(?:analysis|thought)|<\|(?:start|begin_of)_{_THINKING}\|>", re.I
)
_CLOSES = re.compile(
    rf"[<◁]/{_THINKING}[>▷]|\[/THINK\]|<\|channel\|>final<\|message\|>|<channel\|>|<\|end(?:_of)?_{_THINKING}\|>", re.I
)
_FRAME = re.compile(r"<\|(?:(?:start|end|begin)(?:_of)?_(?:response|solution|text)|return|end)\|>", re.I)
_TAGGED = re.compile(r"<answer>(.*?)(?:</answer>|$)", re.I | re.S)

SENTENCE_END = re.compile(r"[\w\")]{3}[.!?](?:\s|$)|[。！？]")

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
_AFTER_A_SENTENCE = re.compile(r"""(?:[.!?]["'”’)*]*\s|[。！？\n])\s*$""")

# What follows these explains the confidence, and the answers that it names are not the reply's.
REFLECTION, ALTERNATIVES = "Self-reflection:", "Other possibilities:"

_REMARK = re.compile(rf"(?<=\S)\.\s(?:{REFLECTION}|{ALTERNATIVES})")
_ALTERNATIVE = re.compile(r"\s*([^;]+?) \((\d{1,3})%\)")
_CONFIDENCE_ENDING = re.compile(
    r"""(?:^|[.,;!。\n(\[<–—]|\s-|\s(?=\**confidence\**\s?[:=\d]|with\s\d))\s{0,3}[(\[<*]{0,2}(?:but\s|though\s|and\s)?
    (?:
        (?:my\s)?(?:confidence|certainty)(?:\s(?:level|score))?\*{0,2}\s?(?:[:=>]\s{0,3}|is\b|(?=\.?\d))[^\n]{0,40}
      | (?:I(?:\sam|['’]m)\s|with\s)?(?:about\s)?\d{1,3}(?:\.\d+)?\s?%\s(?:sure|confident|certain|confidence)[^\n]{0,20}
      | I(?:\sam|['’]m)\s(?:(?!not\s|far\s|hardly\s|less\s)\w+\s){0,3}(?:sure|confident|certain)
        (?:\s(?:of|about)\s(?:it|this|that)(?:\sanswer)?)?
    )[.)\]\s]{0,4}$""",
    re.I | re.X,
)
_PROBABILITY = re.compile(
    r"""(?P<minus>(?<=[\s:=])-|^-)?(?P<number>\d+(?:\.\d+|,\d\d?\b)?|\.\d+)
    \s*(?:(?P<percent>%|per\s?cent)|(?:/|out\ of)\s*(?P<scale>[1-9]\d*))?""",
    re.X,
)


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
    reply, unsure = before_doubt(reply)
    reply = without_enough(reply)
    ending = _ENDING.search(reply, max(0, len(reply) - _TAIL)) if "sure" in reply[-8:].lower() else None
    if ending:
        reply, unsure = reply[: ending.start()].rstrip(), unsure or bool(ending[1])
    if "Are you" in reply:
        reply = reply.partition(SURE_QUESTION)[0].rstrip()
        start = reply.rfind("Are you")
        if start > 0 and SURE_QUESTION.startswith(reply[start:]):  # cut off by the length limit
            reply = reply[:start].rstrip()
    return reply, unsure


def before_doubt(reply: str) -> tuple[str, bool]:
    """What precedes DOUBT, and whether there is one. The length limit may have cut it after its first word."""
    start = reply.find(DOUBT) if DOUBT in reply else reply.rfind("Mind")
    if start < 0 or not DOUBT.startswith(reply[start : start + len(DOUBT)]):
        return reply, False
    if reply[start:] == "Mind" and reply[:start].rstrip()[-1:] not in tuple(".!?"):  # as in a film's name
        return reply, False
    return reply[:start].rstrip(), True


def late_doubt(reply: str) -> tuple[str, str] | None:
    """What stands and the sentence that is withdrawn, where DOUBT follows a later sentence than the first.

    A courtesy such as "Great question!" does not count as a first sentence.
    """
    said, doubts = before_doubt(final_reply(reply))
    if not doubts:
        return None
    earlier = whole_sentences(Reply(said))
    if "".join(earlier) == said:
        earlier = earlier[:-1]
    if all(map(is_small_talk, earlier)):
        return None
    standing = "".join(earlier)
    return standing, said.removeprefix(standing).strip()


def standing_reply(reply: str) -> str:
    """The reply without a later sentence that it doubts, and without that doubt. Any other is left as it is."""
    parts = late_doubt(reply)
    return parts[0] if parts else reply


def without_enough(reply: str) -> str:
    """The reply without ENOUGH, or without as much of it as the length limit left after a sentence."""
    if ENOUGH in reply:
        return " ".join(part.strip() for part in reply.split(ENOUGH)).strip()
    before, word, rest = reply.rpartition(ENOUGH.split()[0])
    is_cut = word and ENOUGH.startswith(word + rest) and _AFTER_A_SENTENCE.search(before[-_TAIL:])
    return before.rstrip() if is_cut else reply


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
    """The reply without its thinking block and without an ending that calls it sure or unsure."""
    return split_reply(reply)[0]


def may_lack_its_answer(reply: Reply, *, in_sentences: bool) -> bool:
    """Because the length limit cut it. A model that speaks in its own sentences answers first, and then goes on."""
    return reply.cut and not (in_sentences and SENTENCE_END.search(reply.text))


def without_confidence(answer: str) -> str:
    """ "Paris" from "Paris. Confidence: 80%". A reply that is nothing but a confidence is left whole."""
    if ":" in answer and (remark := _REMARK.search(answer)):
        return answer[: remark.start()]
    start = _ending_start(answer)
    return answer[:start].rstrip() if start and not is_small_talk(answer[:start]) else answer


def stated_confidence(reply: str) -> float | None:
    """0.8 from "Paris. Confidence: 80%". None where the reply ends otherwise, or gives no answer first."""
    start = _ending_start(reply)
    if not start or not any(map(str.isalnum, final_reply(reply[:start]))):
        return None
    return stated_probability(reply[start:].removeprefix("."))


def stated_alternatives(reply: str) -> list[tuple[str, float]]:
    """[("Lyon", 0.2)] from "Paris. Other possibilities: Lyon (20%). Confidence: 70%"."""
    return [(text, int(percent) / 100) for text, percent in _ALTERNATIVE.findall(reply.partition(ALTERNATIVES)[2])]


def stated_probability(text: str) -> float | None:
    """The text's first number as a share: "80%", "80", "0.8", ".8" and "8/10" are all 0.8."""
    found = _PROBABILITY.search(text)
    if not found or found["minus"]:
        return None
    share = float(found["number"].replace(",", "."))
    if found["scale"]:
        share /= float(found["scale"])
    elif found["percent"] or share > 1:
        share /= 100
    return share if share <= 1 else None


def _ending_start(reply: str) -> int | None:
    tail = reply[-_TAIL:].lower()
    if "sure" not in tail and "confiden" not in tail and "certain" not in tail:
        return None
    found = _CONFIDENCE_ENDING.search(reply, max(0, len(reply) - _TAIL))
    return found.start() if found else None
