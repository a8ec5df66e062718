"""Text as comparable words, without case, accents, punctuation or the spelling of numbers; and its language."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal

# Thai, Lao, Myanmar, Khmer, kana and Chinese have no spaces, so each character counts as a word.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30fa\u30fc\u3400-\u9fff\U00020000-\U0003134f"
VOWEL_SIGNS = "\u0900-\u0963\u0971-\u0dff"  # Indic vowels are marks, which `\w` leaves out
_NUMBER = r"(?:(?<![^\s(=:$])-)?(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+|(?<![^\s(=$])(?=\.[0-9]))(?:\.[0-9]+)?"
_SIGNED_LETTER = r"\b(?:ab|[a-z])(?:\+\+?|#|-(?![^\s.,)]))(?!\w)"  # C++, F#, A-
_ASCII_WORD = re.compile(rf"{_SIGNED_LETTER}|[a-z]+|{_NUMBER}")
_WORD = re.compile(rf"{_SIGNED_LETTER}|{_NUMBER}|[{_UNSPACED}]|(?:[^\W0-9_{_UNSPACED}]|[{VOWEL_SIGNS}])+")
_ACCENTS = re.compile("[\u0300-\u036f\u0591-\u05bd\u05c1\u05c2\u064b-\u0655\u00ad\u200b-\u200d\ufe0f]")
_OTHER_DIGIT = re.compile(r"[^\D0-9]")
_SPELLINGS = str.maketrans(
    {"ø": "o", "ł": "l", "đ": "d", "ð": "d", "þ": "th", "æ": "ae", "œ": "oe", "ı": "i", "−": "-", "♯": "#"}
    | dict.fromkeys("’‘ʼʻ`", "'")
)
_POSSESSIVE = re.compile(r"(?<=\w)'(?=s\b)|(?<=[a-z])'(?=[a-z])")
_DOTTED = re.compile(r"\b(?:[a-z]\.){1,8}[a-z]\b")
_ORDINAL_ENDING = re.compile(r"(?<=[0-9])(?:st|nd|rd|th)\b")
_DIGIT = re.compile("[0-9]")
_ARTICLES = ("the", "a", "an")

FILLER = frozenset({"a", "an", "the", "of", "in", "is", "are", "was", "were", "do", "does", "did", "s", "please"})
UNSPACED = re.compile(f"[{_UNSPACED}]")

_CARDINALS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety"
)
_ORDINALS = (
    "zeroth first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth fourteenth "
    "fifteenth sixteenth seventeenth eighteenth nineteenth twentieth thirtieth fortieth fiftieth sixtieth "
    "seventieth eightieth ninetieth"
)
_VALUES = [*range(20), *range(20, 100, 10)]
_ORDINAL = dict(zip(_ORDINALS.split(), _VALUES, strict=True))
_SMALL = dict(zip(_CARDINALS.split(), _VALUES, strict=True)) | _ORDINAL
SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
NUMBER_WORDS = frozenset(_SMALL | SCALES)
COUNTING_WORDS = sorted(NUMBER_WORDS - _ORDINAL.keys())

_PLAINLY_ENGLISH = re.compile(r"\b(?:the|what|which|who|whose|when|where|why|how|does|did|and|you|your|with)\b", re.I)
_LETTER = re.compile(r"[^\W\d_]")
_FEWEST_LETTERS = 6


def fold(text: str) -> str:
    """Lower case, without accents, with one form for each digit and apostrophe."""
    if text.isascii():
        return text.lower()
    text = _ACCENTS.sub("", unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold()))
    text = _OTHER_DIGIT.sub(lambda digit: str(int(digit[0])), text)
    return unicodedata.normalize("NFC", text).translate(_SPELLINGS)


def words(text: str) -> list[str]:
    text = fold(text)
    if text.isascii() and text.replace(" ", "").isalpha():
        found = text.split()
    else:
        if "'" in text:
            text = _POSSESSIVE.sub("", text)
        if "." in text[:-1]:
            text = _DOTTED.sub(lambda letters: letters[0].replace(".", ""), text)
        text = text.replace("&", " and ")
        pattern = _ASCII_WORD if text.isascii() else _WORD
        if _DIGIT.search(text):
            found = [
                _plain(word) if is_number(word) else word
                for word in pattern.findall(_ORDINAL_ENDING.sub("", text))
                if word
            ]
        else:
            found = pattern.findall(text)
    return found if NUMBER_WORDS.isdisjoint(found) else with_digits(found)


def normalise(text: str) -> str:
    """The text's words joined by spaces, without a leading article. Text with no letter or digit gives ""."""
    return phrase(words(text))


def phrase(found: list[str]) -> str:
    start = 0
    while start + 1 < len(found) and found[start] in _ARTICLES:
        start += 1
    return " ".join(found[start:])


def _plain(number: str) -> str:
    number = number.replace(",", "")
    if "." in number:
        whole, _, decimals = number.partition(".")
        number = f"{whole if whole.strip('-') else whole + '0'}.{decimals}".rstrip("0").rstrip(".")
    return number


def is_number(word: str) -> bool:
    return "0" <= word[-1] <= "9"


def with_digits(words: list[str]) -> list[str]:
    """ "two hundred and six" becomes "206", "1.5 million" becomes "1500000", and "one two" stays two numbers."""
    result = []
    position = 0
    while position < len(words):
        word = words[position]
        scaled = position + 1 < len(words) and words[position + 1] in SCALES
        if word in NUMBER_WORDS or (scaled and is_number(word) and len(word) < 16):
            word, position = _read_number(words, position)
        else:
            position += 1
        result.append(word)
    return result


def _read_number(words: list[str], position: int) -> tuple[str, int]:
    first = words[position]
    if first in SCALES:
        group = Decimal(1)
    else:
        group = Decimal(_SMALL.get(first, first))
        position += 1
    total = Decimal(0)
    room = 10 if first in _SMALL and group >= 20 else 0  # a further small number must be below this
    largest = 10**15  # scales must fall, as in "two million five thousand"
    while position < len(words) and (first in SCALES or words[position - 1] not in _ORDINAL):
        word = words[position]
        following = words[position + 1] if position + 1 < len(words) else ""
        if word == "hundred" and 0 < group < 100:
            group, room = group * 100, 100
        elif word in SCALES and group and 100 < SCALES[word] < largest:
            largest = SCALES[word]
            total, group, room = total + group * largest, Decimal(0), 100
        elif word in _SMALL and 0 < _SMALL[word] < room:
            group, room = group + _SMALL[word], 10 if _SMALL[word] >= 20 else 0
        elif not (word == "and" and room == 100 and _SMALL.get(following)):
            break
        position += 1
    return f"{(total + group).normalize():f}", position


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
