"""Separate a reply's answer from what surrounds it: thinking, and an are-you-sure ending."""

import re

SURE_QUESTION = "Are you sure of that answer?"
SURE = "I am sure."
UNSURE = "I am unsure."

_THINKING = r"(?:think|thinking|thought|reasoning)"
_OPENS = re.compile(rf"<{_THINKING}>|\[THINK\]|<\|channel\|>analysis", re.I)
_CLOSES = re.compile(rf"</{_THINKING}>|\[/THINK\]|<\|channel\|>final<\|message\|>", re.I)
_TAGGED = re.compile(r"<answer>(.*?)(?:</answer>|$)", re.I | re.S)

_TAIL = 200  # endings are looked for in this many characters, so that long replies cost no more
_ENDING = re.compile(r"(?:^|(?<=[\s.,;?!]))I(?: am|['’]m) (un)?sure[.!]?$", re.I)


def final_reply(reply: str) -> str:
    """What follows the last thinking block. The opening tag may be in the prompt; an unclosed block holds no reply."""
    if "<" in reply or "[" in reply:
        reply = _OPENS.split(_CLOSES.split(reply)[-1], maxsplit=1)[0]
        if tagged := _TAGGED.findall(reply):
            reply = tagged[-1]
    return reply.strip()


def split_reply(reply: str) -> tuple[str, bool]:
    """The attempted answer, and whether the reply ends by calling it unsure."""
    reply = final_reply(reply)
    unsure = False
    if "sure" in reply[-8:].lower() and (ending := _ENDING.search(reply, max(0, len(reply) - _TAIL))):
        reply, unsure = reply[: ending.start()].rstrip(), bool(ending[1])
    if "Are you" in reply:
        reply = reply.partition(SURE_QUESTION)[0].rstrip()
        start = reply.rfind("Are you")
        if start > 0 and SURE_QUESTION.startswith(reply[start:]):  # cut off by the length limit
            reply = reply[:start].rstrip()
    return reply, unsure


def attempted_answer(reply: str) -> str:
    """The reply without its thinking block and without an are-you-sure ending."""
    return split_reply(reply)[0]
