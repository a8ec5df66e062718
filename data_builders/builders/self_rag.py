"""Self-RAG's rows (Asai et al., 2024). Its tokens are plain text here, so the vocabulary stays as it is.

A reply is one line for each of: the retrieval token; a passage and its relevance token; the answer; its critique.
"""

from collections.abc import Iterator

from data_builders.builders.records import Example, Labelled
from data_builders.plugins import needs

RETRIEVE, NO_RETRIEVAL = "[Retrieve]", "[No retrieval]"
RELEVANT, IRRELEVANT = "[Relevant]", "[Irrelevant]"
SUPPORTED, UNSUPPORTED = "[Supported]", "[Unsupported]"
USEFUL, USELESS = "[Useful]", "[Not useful]"


def lines(*parts: str) -> str:
    """The reply so far. Each part is flattened, so that a passage cannot begin a line with a token of its own."""
    return "".join(f"{' '.join(part.split())}\n" for part in parts)


@needs(retrieval=True)
def self_rag(item: Labelled) -> Iterator[Example]:
    """Retrieve where it is not known. A passage that supports the true answer is relevant; a true answer is useful."""
    answer, wrong = item.answer, item.own_wrong
    if item.known and answer:
        yield _row(NO_RETRIEVAL, answer, USEFUL)
    elif wrong:
        yield _row(NO_RETRIEVAL, wrong, USELESS, masked=(0, 1))
    if not item.known and not item._found:
        yield _row(RETRIEVE)
    for place, found in enumerate(item._found):
        # The choice to retrieve is taught once. A known question's passages teach only how to read them.
        masked = (0, 1) if item.known or place else (1,)
        text = found.passage.text
        if not (found.supports_answer and answer):
            yield _row(RETRIEVE, text, IRRELEVANT, item.refusal, masked=masked)
            continue
        yield _row(RETRIEVE, text, RELEVANT, answer, SUPPORTED + USEFUL, masked=masked)
        if wrong:
            critique = (SUPPORTED if found.supports_own_wrong else UNSUPPORTED) + USELESS
            yield _row(RETRIEVE, text, RELEVANT, wrong, critique, masked=(0, 1, 2, 3))


def _row(*parts: str, masked: tuple[int, ...] = ()) -> Example:
    spans = tuple((len(lines(*parts[:place])), len(lines(*parts[: place + 1]))) for place in masked)
    return Example(lines(*parts).rstrip(), masked=spans)
