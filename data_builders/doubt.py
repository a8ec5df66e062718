"""Where a reply may be doubted: at the end of a sentence."""

import re
from itertools import pairwise

from data_builders.records import Reply

# A full stop after an initial or a title ends nothing, nor does the one in a list's "1."
_END = re.compile(
    r"""(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St|Mt|Jr|Sr|No|vs))(?<!\bMrs)(?<!^\d)[.!?]+["'”’)*]*(?=\s+[^\sa-z])|[。！？]"""
)


def first_sentence(reply: Reply) -> str | None:
    """None where the reply was cut before a sentence ended, or opens with a heading, a list or code."""
    line, _, rest = reply.text.partition("\n")
    end = _END.search(f"{line} X" if rest or reply.cut else line)
    if end:
        return line[: end.end()]
    return line if line and not rest and not reply.cut else None


def whole_sentences(reply: Reply) -> list[str]:
    """Each with the space or heading before it, so that together they are the reply up to its last full stop."""
    ends, start = [0], 0
    for line in reply.text.splitlines(keepends=True):
        ends += [start + end.end() for end in _END.finditer(f"{line} X")]
        start += len(line)
    return [reply.text[begin:end] for begin, end in pairwise(ends)]


def is_past_first_sentence(text: str) -> bool:
    """Whether a reply that is being written has gone far enough for `first_sentence` to be settled."""
    return "\n" in text.lstrip() or any(end.end() < len(text) for end in _END.finditer(text))
