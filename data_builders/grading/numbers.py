"""English number words as digits."""

from decimal import Decimal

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
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
NUMBER_WORDS = frozenset(_SMALL | _SCALES)
COUNTING_WORDS = sorted(NUMBER_WORDS - _ORDINAL.keys())


def is_number(word: str) -> bool:
    return "0" <= word[-1] <= "9"


def with_digits(words: list[str]) -> list[str]:
    """ "two hundred and six" becomes "206", "1.5 million" becomes "1500000", and "one two" stays two numbers."""
    result = []
    position = 0
    while position < len(words):
        word = words[position]
        scaled = position + 1 < len(words) and words[position + 1] in _SCALES
        if word in NUMBER_WORDS or (scaled and is_number(word) and len(word) < 16):
            word, position = _read_number(words, position)
        else:
            position += 1
        result.append(word)
    return result


def _read_number(words: list[str], position: int) -> tuple[str, int]:
    first = words[position]
    if first in _SCALES:
        group = Decimal(1)
    else:
        group = Decimal(_SMALL.get(first, first))
        position += 1
    total = Decimal(0)
    room = 10 if first in _SMALL and group >= 20 else 0  # a further small number must be below this
    largest = 10**15  # scales must fall, as in "two million five thousand"
    while position < len(words) and (first in _SCALES or words[position - 1] not in _ORDINAL):
        word = words[position]
        following = words[position + 1] if position + 1 < len(words) else ""
        if word == "hundred" and 0 < group < 100:
            group, room = group * 100, 100
        elif word in _SCALES and group and 100 < _SCALES[word] < largest:
            largest = _SCALES[word]
            total, group, room = total + group * largest, Decimal(0), 100
        elif word in _SMALL and 0 < _SMALL[word] < room:
            group, room = group + _SMALL[word], 10 if _SMALL[word] >= 20 else 0
        elif not (word == "and" and room == 100 and _SMALL.get(following)):
            break
        position += 1
    return f"{(total + group).normalize():f}", position
