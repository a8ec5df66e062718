"""Which option of a multiple-choice question a reply picks."""

import re
from string import ascii_uppercase

from data_builders.errors import InputError
from data_builders.grading.replies import last_word
from data_builders.grading.text import normalise
from data_builders.records import Question

_ALONE = re.compile(r"\W*(?:(?:answer|option|choice)\W+)?([a-z])\W*", re.I)
_LEADING = re.compile(r"[\s*(\[]*([A-Z]|[a-z](?=\)))\**(?:[.):\]]|\s[-–—]\s|\n|,(?= (?:because|since|as)\b))")
_STATED = re.compile(
    r"(?:(?i:\b(?:answer|option|choice|choose|pick|select|it|it's|that's)\b(?: is| would be| must be)?)[\s:*]{1,6}"
    r"(?i:option )?|\\boxed\{)[(\[]?([A-Z]|[a-z](?=\)|\.?$))(?![\w'’-])"
)
_IS_RIGHT = re.compile(r"\(?([A-Z])\)? is (?:the )?(?:correct|right|best|answer)")
_ANOTHER = re.compile(r"[)\].]?\s?(?:,|/|,? or|,? and) ?\(?[A-Z]\b(?!['’]| (?:think|am|believe)\b)")
_REJECTED = re.compile(r"[)\]]? (?:is|would be) (?:not|wrong|incorrect)")
_MARKED = re.compile(r"(?<!\S)\(?([A-Z])[.)](?!\S)")
_LABEL = re.compile(r"^(?:[\W_]{0,4}[^\W\d_]{2,20}(?: [^\W\d_]{1,20}){0,3}[ *]{0,3}[:：][\s*]{0,4}){1,3}", re.M)
_CLOSING_LETTER = re.compile(r"(?<![A-Za-z\d'’.-])([A-Z])(?:[\W_]{0,4}|입니다\.?|です。?)$")
_LONE_LETTER = re.compile(r"(?<![A-Za-z\d'’])(?:[B-HJ-Z]|[AI](?! (?!or\b|and\b)[a-z]))(?![A-Za-z\d'’])")
_DENIED = re.compile(r"(?:\b(?:not|nicht|pas|no es|than|except)|n['’]t|不是)\W{0,3}(?:option )?$", re.I)
_LAST_WORD = re.compile(r"\banswer(?: is|:)", re.I)


def choice(question: Question, answer: str) -> bool:
    if not question.choices:
        raise InputError(f"The grader `choice` needs options, and question {question.id} has none. Use `match`.")
    return chosen_option(question, answer) in question.answers


def chosen_option(question: Question, answer: str) -> str | None:
    """The option's text; None when the reply picks none, or several."""
    if answer not in question.choices:
        answer = last_word(answer)
    labels = list(_LABEL.finditer(answer))  # "Antwort:", in any language
    option = _option_in(question, answer)
    if option is None and labels and not _LONE_LETTER.search(answer, 0, labels[-1].end()):
        return _option_in(question, answer[labels[-1].end() :])
    return option


def _option_in(question: Question, answer: str) -> str | None:
    options = dict(zip(ascii_uppercase, question.choices, strict=False))
    alone = _ALONE.fullmatch(answer) if len(answer) <= 40 else None
    if alone and alone[1].upper() in options:
        return options[alone[1].upper()]  # a letter outranks an option whose text is a letter
    # Options can differ in case or punctuation alone, so the literal text goes first.
    for same in (lambda text: text.strip().rstrip("."), normalise):
        said = same(answer)
        equal = {option for option in question.choices if same(option) == said}
        if said and len(equal) == 1:
            return equal.pop()
    stated = [found for found in _STATED.finditer(answer) if found[1].upper() in options and _picks(answer, found)]
    final = [found for found in stated if found[0].lower().startswith(("answer", "\\boxed"))]
    found = final[-1] if final else _LEADING.match(answer) or _IS_RIGHT.match(answer)
    if not found and len({each[1] for each in stated}) == 1:
        found = stated[0]
    if found and found[1].upper() in options:
        return _by_letter(options, answer, found)
    closing = _CLOSING_LETTER.search(answer, max(0, len(answer) - 10))
    if closing and _DENIED.search(answer[: closing.start()][-20:]):
        answer, closing = answer[: closing.start()], None
    letters = set(_LONE_LETTER.findall(answer)) & options.keys()
    marked = set(_MARKED.findall(answer)) & options.keys()
    if len(marked) == 1 and not (closing and len(letters) > 1):
        return options[marked.pop()]
    by_text = _by_text(question.choices, _LAST_WORD.split(answer)[-1])
    if by_text is None and closing and letters == {closing[1]}:
        return options[closing[1]]
    return by_text


def _picks(answer: str, found: re.Match[str]) -> bool:
    after = answer[found.end() : found.end() + 30]
    is_a_word = found[1] in "AI" and re.match(r" (?!(?:because|since|as|is|or|and)\b)[a-z]", after)
    return not is_a_word and not _REJECTED.match(after)


def _by_letter(options: dict[str, str], answer: str, found: re.Match[str]) -> str | None:
    option = options[found[1].upper()]
    rest = answer[found.end() :]
    if _ANOTHER.match(answer, found.end(1)):
        return None
    written_out = normalise(rest.strip().partition("\n")[0])
    if written_out != normalise(option) and written_out in {normalise(other) for other in options.values()} - {""}:
        return None  # the letter of one option with the text of another
    others = {letter: text for letter, text in options.items() if text != option}
    if found.re is _LEADING and any(
        f"{letter}{mark} {text}" in rest for letter, text in others.items() for mark in ".)"
    ):
        return None  # the list of options, copied
    return option


def _by_text(choices: tuple[str, ...], answer: str) -> str | None:
    said = f" {normalise(answer)} "
    named = set()
    for option in sorted(choices, key=len, reverse=True):  # so that "New York" does not also name "York"
        text = normalise(option)
        if text and f" {text} " in said:
            said = re.sub(rf" (?:not|isnt)(?: the| an?)? {re.escape(text)}(?= )", " |", said)
            if f" {text} " in said:
                named.add(option)
                said = said.replace(f" {text} ", " | ")
    return named.pop() if len(named) == 1 else None
