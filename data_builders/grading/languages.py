"""Which language a set of questions is in, where it is not the English that the graders know."""

import re
from collections import Counter
from collections.abc import Sequence

_PLAINLY_ENGLISH = re.compile(r"\b(?:the|what|which|who|whose|when|where|why|how|does|did|and|you|your|with)\b", re.I)
_LETTER = re.compile(r"[^\W\d_]")
_FEWEST_LETTERS = 6


def foreign_languages(texts: Sequence[str]) -> Counter[str]:
    """How many of the texts are in each other language, by its ISO 639 code. Bare sums and codes are in none."""
    doubtful = [text[:300] for text in texts if not _PLAINLY_ENGLISH.search(text)]
    doubtful = [text for text in doubtful if len(_LETTER.findall(text)) >= _FEWEST_LETTERS]
    if not doubtful:
        return Counter()
    import py3langid  # its model takes a second to load

    # Names make one short English question look foreign, but not many of them together.
    together = py3langid.classify(" ".join(doubtful))[0]
    languages = Counter(py3langid.classify(text)[0] for text in doubtful)
    if together == "en" and 2 * languages["en"] >= len(doubtful):
        return Counter()
    del languages["en"]
    return languages
