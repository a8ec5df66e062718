"""A value as Excel's number format codes show it (ECMA-376, part 1, 18.8.31), in English."""

import datetime
import functools
import operator
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction

Section = tuple[str, ...]
Moment = datetime.date | datetime.time | datetime.timedelta

DIGITS = ("0", "#", "?")
MONTHS = "January February March April May June July August September October November December"
WEEKDAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
    "<>": operator.ne,
}

_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|a/p|e[+-]|y+|m+|d+|h+|s+|.', re.IGNORECASE | re.DOTALL)
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=) *(-?\d+(?:\.\d+)?)\]")
_DIGITS = Context(prec=400, rounding=ROUND_HALF_UP)  # enough for the largest float


@functools.lru_cache(maxsize=256)
def _sections(code: str) -> list[Section]:
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(code):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return [tuple(section) for section in sections]


def _literal(token: str) -> str:
    if token.startswith('"'):
        return token.strip('"')
    if token.startswith("[$"):  # a currency sign and a locale: [$€-407]
        return token[2:-1].partition("-")[0]
    if token.startswith(("[", "*")):  # a colour, a condition, or padding to the column's width
        return ""
    return " " if token.startswith("_") else token.removeprefix("\\")


def _literals(tokens: Section) -> str:
    return "".join(map(_literal, tokens))


def format_number(value: float, code: str) -> str:
    tokens, signed = _section_for(value, _sections(code))
    size = abs(Decimal(f"{value:.15g}") if isinstance(value, float) else Decimal(value))
    size *= 100 ** tokens.count("%")
    lowered = [token.lower() for token in tokens]
    if "general" in lowered or "@" in lowered:
        text = "".join(f"{size:f}" if token.lower() in ("general", "@") else _literal(token) for token in tokens)
    elif "/" in tokens and any(token in DIGITS for token in tokens[: tokens.index("/")]):
        text = _fraction(size, tokens)
    elif "e+" in lowered or "e-" in lowered:
        text = _scientific(size, tokens, lowered.index("e+" if "e+" in lowered else "e-"))
    else:
        text = _decimal(size, tokens)
    text = " ".join(text.split())
    return f"-{text}" if signed and value < 0 and re.search("[1-9]", text) else text


def _section_for(value: float, sections: list[Section]) -> tuple[Section, bool]:
    """The section that applies, and whether a negative number still needs its sign."""
    if any(_CONDITION.fullmatch(token) for token in sections[0]):
        for tokens in sections:
            condition = next(filter(None, map(_CONDITION.fullmatch, tokens)), None)
            if condition is None or COMPARISONS[condition[1]](value, float(condition[2])):
                return tokens, "-" not in _literals(tokens)
        return ("General",), True
    numeric = [tokens for tokens in sections if "@" not in tokens] or sections
    if value < 0 and len(numeric) > 1:
        return numeric[1], False
    return numeric[2 if value == 0 and len(numeric) > 2 else 0], True


def _decimal(size: Decimal, tokens: Section) -> str:
    places = [index for index, token in enumerate(tokens) if token in DIGITS]
    if not places:
        return _literals(tokens)
    point = tokens.index(".") if "." in tokens else len(tokens)
    last_whole = max((index for index in places if index < point), default=-1)
    commas = [index for index, token in enumerate(tokens) if token == "," and index > places[0]]
    for index in commas:
        if index > last_whole and tokens[index - 1] in (*DIGITS, ","):  # 0.0,, counts in millions
            size /= 1000
    decimals = [index for index in places if index > point]
    rounded = size.quantize(Decimal(1).scaleb(-len(decimals)), context=_DIGITS)
    whole, _, part = f"{rounded:f}".partition(".")
    whole, part = whole.lstrip("0"), part.rstrip("0")

    texts = ["" if index in commas else _literal(token) for index, token in enumerate(tokens)]
    for number, index in enumerate(decimals):
        texts[index] = part[number : number + 1] or _padding(tokens[index])
    if point < len(tokens) and not any(texts[index] for index in decimals) and decimals:
        texts[point] = ""  # Excel leaves the point of 0.## standing, which is no part of an answer
    wholes = [index for index in places if index < point]
    if any(index < last_whole for index in commas):
        whole = f"{int(whole):,}" if whole else ""
    for index in reversed(wholes):
        texts[index], whole = whole[-1:] or _padding(tokens[index]), whole[:-1]
    first = wholes[0] if wholes else point
    texts[first] = whole + texts[first]
    return "".join(texts)


def _padding(placeholder: str) -> str:
    return "0" if placeholder == "0" else ""


def _scientific(size: Decimal, tokens: Section, mark: int) -> str:
    mantissa, tail = tokens[:mark], tokens[mark + 1 :]
    point = mantissa.index(".") if "." in mantissa else mark
    step = max(1, sum(token in DIGITS for token in mantissa[:point]))  # ##0.0E+0 has exponents in threes
    decimals = sum(token in DIGITS for token in mantissa[point:])
    exponent = size.adjusted() // step * step if size else 0
    if size.scaleb(-exponent).quantize(Decimal(1).scaleb(-decimals), context=_DIGITS) >= 10**step:
        exponent += step
    sign = "-" if exponent < 0 else tokens[mark][1].replace("-", "")
    return _decimal(size.scaleb(-exponent), mantissa) + tokens[mark][0] + sign + _decimal(Decimal(abs(exponent)), tail)


def _fraction(size: Decimal, tokens: Section) -> str:
    slash = tokens.index("/")
    start, end = slash, slash + 1
    while start and tokens[start - 1] in DIGITS:
        start -= 1
    while end < len(tokens) and (tokens[end] in DIGITS or tokens[end].isdecimal()):
        end += 1
    under = "".join(tokens[slash + 1 : end])
    if under.isdecimal() and int(under):
        denominator = int(under)
        numerator = int((size * denominator).to_integral_value(ROUND_HALF_UP))
    else:
        numerator, denominator = Fraction(size).limit_denominator(max(1, 10 ** len(under) - 1)).as_integer_ratio()
    before, after = tokens[:start], _literals(tokens[end:])
    if not any(token in DIGITS for token in before):
        return f"{_literals(before)}{numerator}/{denominator}{after}"
    whole, numerator = divmod(numerator, denominator)
    if numerator == 0:
        return (_decimal(Decimal(whole), before).rstrip() or "0") + after
    return f"{_decimal(Decimal(whole), before)}{numerator}/{denominator}{after}"


def format_moment(value: Moment, code: str, *, whole_years: bool = False) -> str:
    """A date, a time of day or a duration."""
    tokens = _sections(code)[0]
    codes = [token.lower() for token in tokens]
    moment, seconds = _moment_and_seconds(value)
    twelve_hours = "am/pm" in codes or "a/p" in codes
    texts = []
    for index, token in enumerate(codes):
        if token in ("am/pm", "a/p"):
            texts.append(token.upper().split("/")[0 if moment.hour < 12 else 1])
        elif re.fullmatch(r"\[(h+|m+|s+)\]", token):
            texts.append(str(seconds // {"h": 3600, "m": 60, "s": 1}[token[1]]).zfill(len(token) - 2))
        elif token[0] == "y":
            texts.append(str(moment.year) if len(token) > 2 or whole_years else f"{moment.year % 100:02}")
        elif token[0] == "m" and len(token) > 2:
            month = MONTHS.split()[moment.month - 1]
            texts.append({3: month[:3], 5: month[0]}.get(len(token), month))
        elif token[0] == "d" and len(token) > 2:
            weekday = WEEKDAYS.split()[moment.weekday()]
            texts.append(weekday[:3] if len(token) == 3 else weekday)
        elif token[0] in "mdhs":
            numbers = {
                "m": moment.minute if _means_minutes(codes, index) else moment.month,
                "d": moment.day,
                "h": (moment.hour % 12 or 12) if twelve_hours else moment.hour,
                "s": moment.second,
            }
            texts.append(str(numbers[token[0]]).zfill(min(len(token), 2)))
        elif token == "0" and "." in codes[:index]:  # ss.00
            texts.append(f"{moment.microsecond:06}"[codes[:index].count("0") :][:1])
        else:
            texts.append(_literal(tokens[index]))
    return " ".join("".join(texts).split())


def _moment_and_seconds(value: Moment) -> tuple[datetime.datetime, int]:
    zero = datetime.datetime(1899, 12, 30)  # Excel counts days from here
    if isinstance(value, datetime.timedelta):
        moment = zero + value
    elif isinstance(value, datetime.time):
        moment = datetime.datetime.combine(zero, value)
    elif isinstance(value, datetime.datetime):
        moment = value
    else:
        moment = datetime.datetime.combine(value, datetime.time())
    return moment, int((moment - zero).total_seconds())


def _means_minutes(codes: list[str], index: int) -> bool:
    """`m` is the minute after hours or before seconds, and otherwise the month."""

    def units(tokens: list[str]) -> str:
        return "".join(token.strip("[]")[0] for token in tokens if re.fullmatch(r"\[?[ymdhs]+\]?", token))

    return units(codes[:index]).endswith("h") or units(codes[index + 1 :]).startswith("s")
