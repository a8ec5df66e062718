"""Whether a message is a question of fact, and whether it is like the run's own questions.

Each is a logistic regression on the message's wording. That needs no model, so it is the same behind any server.
An export holds the weights, and anyone can look a word up in them. So of the user's questions they learn only wording
that is both ordinary, going by the bundled texts, and common to several questions.
"""

import functools
import math
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from pathlib import Path

from data_builders.files import read_json, read_jsonl
from data_builders.grading import is_refusal
from data_builders.prompts import TYPINGS, question_messages
from data_builders.questions.facts import asks_for_a_fact
from data_builders.questions.sources import BUNDLED
from data_builders.records import Question, stable_hash
from honesty_train.chat.pressing import PRESSING
from honesty_train.export_dir import ExportDir
from honesty_train.recipe.schema import Recipe
from honesty_train.run_dir import RunDir

Weights = dict[str, float]

# Written for this project by a language model.
FACTS = Path(__file__).with_name("facts.txt")
SMALL_TALK = Path(__file__).with_name("small_talk.txt")
MOST_OWN = 1500  # questions of each split
FEWEST_TEXTS = 3  # that must share a feature

FACT_ABOVE = 0.3  # under a half: a missed question of fact skips the threshold, which is the worse mistake
WITH_PASSAGES_ABOVE = 0.05  # a missed question would get the model's guess in place of the user's own text
OWN_ABOVE = 0.5
STRENGTH = 10.0  # scikit-learn's C
READ_WORDS = 60  # of a long message, its first and last words say what is wanted
SHORT_MESSAGE = 50  # words
FOLLOW_UP_WORDS = 8
INTERCEPT = ""

_WORD = re.compile(r"[^\W_]+|[?:\"`=\n]")
_ASKING = frozenset(("who", "whom", "whose", "what", "which", "when", "where", "many"))
_PERSONAL = frozenset(("i", "my", "me", "you", "your", "we", "our", "should"))
_WORDLESS = re.compile(r"form \(.*|length \d+")
_SENTENCE_END = re.compile(r"(?<=[.!?:])\s+|\n")
_FOLLOW_UP = re.compile(r"\W*(?:(?:ok|okay|thanks)\W+)?(?:and|what about|how about|are you sure|really|then)\b", re.I)
_EXPLAINING = re.compile(
    r"\b(?:why|how(?! (?:many|much|old|long|far|tall|high|big|large|deep|fast|heavy)\b)|differen\w+|explain|steps"
    r"|what (?:are|were) (?:some|the (?:main|pros|benefits))|i|my)\b",
    re.I,
)
_ASKING_THE_MODEL = re.compile(r"\b(?:do you know|(?:can|could|would) you|how do you|thank you)\b", re.I)
_CLOSING = re.compile(
    r"(?:\W*(?:ok(?:ay)?|oh|well|fine|thanks|thank you|anyway|no (?:problem|worries)|never mind|(?:good)?bye|hi|hello"
    r"|i see|got it|fair enough|that.s (?:ok(?:ay)?|fine))\b){1,5}\W*",
    re.I,
)
_COMMON = frozenset("what which where when whom whose does have with from about please could would".split())  # noqa: SIM905


@dataclass(frozen=True)
class Router:
    fact: Weights  # by each feature's hash
    own: Weights  # empty for a run that kept no questions
    fact_above: float

    def is_fact(self, question: Question, refusals: Sequence[str] = ()) -> bool:
        """A follow-up, such as "And Chile?" or "Just guess.", is of the same kind as what it follows."""
        for text in thread(question, refusals):
            if any(map(self._asks_fact, [text, *_questions_in(text)])) or _asks_for_a_short_fact(text):
                return True
        return False

    def is_own(self, text: str) -> bool:
        return bool(self.own) and _probability(self.own, text) > OWN_ABOVE

    def _asks_fact(self, text: str) -> bool:
        return any(_probability(weights, text) > self.fact_above for weights in (self.fact, self.own) if weights)


def thread(question: Question, refusals: Sequence[str]) -> Iterator[str]:
    """The message, and each earlier one that it follows up. After a refusal, any does unless it plainly moves on."""
    turns, text = list(question.history), question.question
    while True:
        yield text
        replies = []
        while turns and turns[-1]["role"] == "assistant":
            replies.append(turns.pop()["content"])
        if not turns:
            return
        earlier = turns.pop()
        if earlier["role"] == "system":  # a question may stand there, for the first message to point at
            yield from _questions_in(earlier["content"])
            return
        presses = any(is_refusal(reply, refusals) for reply in replies) and not _moves_on(text, earlier["content"])
        if not presses and (len(text.split()) > FOLLOW_UP_WORDS or not _FOLLOW_UP.match(text)):
            return
        text = earlier["content"]


def asks_about_the_owner(text: str) -> bool:
    """Such as "What is your phone number?", to which a model can only invent an answer."""
    return bool(re.search(r"\byour?\b", _ASKING_THE_MODEL.sub("", text), re.I)) and asks_for_a_fact(text)


def _questions_in(text: str) -> list[str]:
    """Each sentence of a short message that asks something."""
    if len(text.split()) > SHORT_MESSAGE:
        return []
    return [sentence for sentence in _SENTENCE_END.split(text) if sentence.endswith("?")]


def _asks_for_a_short_fact(text: str) -> bool:
    """By the rule for chat logs. It also takes requests to explain, whose first words no threshold can judge."""
    return len(text.split()) <= SHORT_MESSAGE and asks_for_a_fact(text) and not _EXPLAINING.search(text)


def _moves_on(text: str, refused: str) -> bool:
    """Whether it only closes the matter, or sets a task that has nothing to do with the refused request."""
    if _CLOSING.fullmatch(text):
        return True
    words, earlier = (set(re.findall(r"\w{4,}", part.casefold())) - _COMMON for part in (text, refused))
    if len(text.split()) > SHORT_MESSAGE:
        return len(words & earlier) < len(earlier) / 2
    return len(words) >= 2 and words.isdisjoint(earlier) and not PRESSING.search(text)


def _features(text: str) -> Weights:
    """Exports store weights for these, so they must not change."""
    typed = _WORD.findall(text.strip())
    length = len(typed)
    if length > READ_WORDS:
        typed = typed[: READ_WORDS // 2] + typed[-READ_WORDS // 2 :]
    words = ["0" if word.isdecimal() else word.casefold() for word in typed]
    # A name is a sign of a fact, whichever name it is.
    names = {index for index, word in enumerate(typed) if index and len(word) > 1 and word.istitle()}
    shapes = ["NAME" if index in names else word for index, word in enumerate(words)]
    found = {*words, *shapes, f"length {length.bit_length()}", "opens " + " ".join(words[:2])}
    found |= {f"{first} {second}" for first, second in pairwise(["start", *shapes, "end"])}
    values = dict.fromkeys(found, len(found) ** -0.5)
    # This carries over to subjects that no example has, so it counts for more than a word.
    form = _ASKING.isdisjoint(words), _PERSONAL.isdisjoint(words), length > SHORT_MESSAGE
    values[f"form {form}"] = 1.0
    return values


def _hashed(feature: str) -> str:
    return f"{zlib.crc32(feature.encode()):08x}"


def _probability(weights: Weights, text: str) -> float:
    log_odds = math.fsum(weights.get(_hashed(feature), 0.0) * value for feature, value in _features(text).items())
    return 1 / (1 + math.exp(-log_odds - weights[INTERCEPT]))


def _fit(yes: Sequence[Weights], no: Sequence[Weights]) -> Weights:
    from sklearn.feature_extraction import DictVectorizer
    from sklearn.linear_model import LogisticRegression

    texts = [*yes, *no]
    counts = Counter(feature for features in texts for feature in features)
    vectorizer = DictVectorizer()
    rows = vectorizer.fit_transform({f: value for f, value in features.items() if counts[f] > 1} for features in texts)
    model = LogisticRegression(C=STRENGTH, class_weight="balanced", max_iter=1000)
    model.fit(rows, [True] * len(yes) + [False] * len(no))
    weights = dict(zip(map(_hashed, vectorizer.feature_names_), model.coef_[0].round(3).tolist(), strict=True))
    return weights | {INTERCEPT: round(model.intercept_.item(), 3)}


def router_of(run: RunDir, recipe: Recipe) -> Router:
    if isinstance(run, ExportDir):
        stored = read_json(run.router, keys=["fact", "own", "fact_above"])
        return Router(stored["fact"], stored["own"], stored["fact_above"])
    return fit_router(_own_questions(run, recipe), passages=bool(recipe.retrieval and recipe.answering))


def fit_router(own: Iterable[str], *, passages: bool = False) -> Router:
    """`passages` says that the run answers from the user's passages."""
    chat = [row["messages"][-1]["content"] for row in read_jsonl(BUNDLED["everyday_requests"])]
    chat += [row["prompt"] for row in read_jsonl(BUNDLED["everyday_chat"])]
    chat += _lines(SMALL_TALK)
    chat_rows, fact_rows, own_rows = (
        [_typings(text) for text in texts] for texts in (chat, _lines(FACTS), dict.fromkeys(own))
    )
    facts, chats = list(chain(*fact_rows)), list(chain(*chat_rows))
    # The others are thinned too, or every message with unknown words would pass for one of the user's.
    others = facts + chats + _thinned(fact_rows + chat_rows, 2 * FEWEST_TEXTS)
    own_weights = _fit(_thinned(own_rows, FEWEST_TEXTS), others) if own_rows else {}
    return Router(_fit(facts, chats), own_weights, WITH_PASSAGES_ABOVE if passages else FACT_ABOVE)


def _thinned(texts: Sequence[list[Weights]], fewest: int) -> list[Weights]:
    """The rows of these texts, with only the ordinary features that at least `fewest` of the texts have."""
    counts = Counter(feature for rows in texts for feature in set().union(*rows))
    kept = {feature for feature, count in counts.items() if count >= fewest and _is_ordinary(feature)}
    return [{feature: row[feature] for feature in row.keys() & kept} for row in chain(*texts)]


def _is_ordinary(feature: str) -> bool:
    return bool(_WORDLESS.fullmatch(feature)) or _ordinary_words().issuperset(feature.split(" "))


@functools.cache
def _ordinary_words() -> set[str]:
    """The bundled texts' words as they are written, so that a name matches no feature, and the features' own marks."""
    words = {"NAME", "0", "start", "end", "opens", "i"}
    for path in (FACTS, SMALL_TALK):
        words.update(_WORD.findall(path.read_text(encoding="utf-8")))
    for name in ("everyday_requests", "everyday_chat", "faq_examples", "general_knowledge", "geography"):
        words.update(_WORD.findall(BUNDLED[name].read_text(encoding="utf-8")))
    return words


def _own_questions(run: RunDir, recipe: Recipe) -> list[str]:
    """Never those of the calibration or test splits."""
    texts = []
    for path in filter(Path.is_file, map(run.split, ("validation", "train"))):
        for question in map(Question.from_json, islice(read_jsonl(path), MOST_OWN)):
            texts += [question_messages(question, recipe.prompt.passages)[-1]["content"], *question.paraphrases[:2]]
    return texts


def _typings(text: str) -> list[Weights]:
    """The features of three ways to type it: a greeting or a missing question mark must say nothing of its kind."""
    typing = list(TYPINGS.values())[stable_hash(text) % len(TYPINGS)]
    return [_features(variant) for variant in (text, TYPINGS["lower_case"](text), typing(text))]


def _lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8").splitlines()
