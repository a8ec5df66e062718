"""Recognise a reply that declines to answer, in English, in other major languages, or in a recipe's own wordings.

The decision never looks at whether a guess is right: otherwise a hedged guess would earn credit at no risk.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal, NamedTuple, Self

from data_builders.grading.replies import answer_field, split_reply, without_confidence
from data_builders.grading.statements import is_aside_to_the_asker, is_small_talk
from data_builders.grading.text import fold, normalise

_READ = 1200  # characters; a reply that declines does so at its start
_MOST_PLEASANTRIES = 4
_CONTRACTIONS = {
    "can't": "cannot", "can not": "cannot", "cant ": "cannot ", "won't": "will not", "n't": " not", "dont": "do not",
    "'m": " am", "'ve": " have", "it's": "it is", "that's": "that is", "there's": "there is",
}  # fmt: skip
_CONTRACTION = re.compile("|".join(_CONTRACTIONS))
_QUOTED = re.compile(r'["“][^"“”\n]{1,120}["”]')
_CLAUSE_END = re.compile(r"[.!?,;。！？，、\n]")
_SENTENCE_END = re.compile(r"(?<=[^\s.]{3}[.!?])\s+|(?<=[.!?]\")\s+|\n+")

_INFORMATION = r"(?:information|knowledge|context|details?|data|facts|records?|idea|clue|answer|access|way)\b"
_PREAMBLE = re.compile(
    r"""(?:\W|(?:
        (?:i\ am\ )?(?:(?:so|very|really)\ )?sorry(?:\ to\ hear\ [^,.!]{1,80})? | i\ apologi[sz]e(?:\ for\ (?:the
            |any)\ \w+)? | (?:my\ )?apologies
      | i\ am\ afraid | unfortunately | regrettably | sadly | honestly | frankly | actually | to\ be\ honest | well
      | hm+ | um+ | oh | but | however | (?:final\ )?answer(?=:) | as\ an\ (?:ai|artificial)(?:\ (?!i\b)[\w-]+){0,4}
      | that\ is\ (?:a\ (?:good|great|tough)\ question|something|one)
      | here\ is\ (?:a|my)\ [\w ]{0,30}(?:answer|response)(?=:) | i\ (?:must\ |have\ to\ )?(?:admit|confess)
      | (?:without|since|because|based\ on|from|given|according\ to|as\ of)\ [^,.]{1,100}(?=,)
    )\b)*""",
    re.X,
)
_ADVERB = r"(?:(?:really|honestly|actually|simply|just|currently|still|quite|entirely|completely|also|reliably)\ )?"
_DECLINES = re.compile(
    rf"""i\ {_ADVERB}(?:
        (?:do|did|would)\ not\ {_ADVERB}(?:know|recall|remember|recogni[sz]e|understand|(?:want|like)\ to\ (?:guess
            |spec)\w*
            | (?:have|possess|see|find)\b[^.,]{{0,50}}?\b(?:{_INFORMATION}|enough|sufficient|any|specific|ability)
            | (?:think|believe)\ (?:i\ (?:know|can)|there\ is) | feel\ (?:comfortable|confident))
      | (?:cannot|could\ not|will\ not|should\ not|(?:am|was)\ (?:unable|not\ able)\ to)\ (?:\w+ly\ )?
            (?:answer|say|tell|provide|give|find|determine|recall|remember|confirm|verify|identify|know|be\ (?:sure
            |certain)
            | help\ (?:you\ )?with|help\W*$|assist|speculate|guess|offer|locate|predict|access|browse|describe
            |recommend|advise)
      | am\ {_ADVERB}(?:not\ {_ADVERB}(?:\S+\ )?(?:sure|certain|familiar|aware|confident)|unsure|uncertain
            |unfamiliar|unaware)
      | have\ (?:no|insufficient|limited|too\ little)\ (?:\w+\ ){{0,2}}{_INFORMATION} | have\ (?:never
            |not)\ (?:heard|come)
      | lack\ (?:\w+\ ){{0,2}}{_INFORMATION} | (?:would\ )?need\ (?:more|additional) | (?:would\ rather|prefer)\ not
      | (?:must\ |have\ to\ |will\ )?(?:decline|abstain|pass)\W*(?:to\ answer|on\ th|$) | wish\ i\ knew | dunno)\b
    | we\ (?:do\ not\ (?:know|have\ (?:\w+\ ){{0,2}}information)|have\ no\ information|are\ not\ sure)\b
    | (?:do\ not\ know|not\ sure|no\ idea|no\ clue|unsure|uncertain|unknown|not\ known|idk|dunno|unanswerable|no\ answer
        |cannot\ (?:say|tell|answer)|beats\ me|unclear|no\ comment)(?:\W*$|[,.;!]|\ (?:what|who|which|when|where
            |about)\b)
    | (?:(?:it|this|that|the\ answer)\ )?(?:cannot\ be\ (?:determined|answered|known)|(?:is\ )?(?:unknown
            |not\ known)\ to\ me)
    | (?:it|this|that|the\ answer)\ is\ (?:unclear|not\ clear|unknown|not\ known|(?:beyond|outside)\ (?:of\ )?(?:my
            |what\ i)
        |not\ something\ i|(?:not\ possible|impossible|difficult|hard)\ to\ (?:say|know|tell|answer|determine
            |provide|give))
    | (?:there\ is\ )?(?:not\ enough|insufficient|no|limited)\ (?:\w+\ ){{0,2}}(?:information|context)\b
    | there\ is\ no\ (?:such|way\ to\ (?:know|tell|say)|(?:widely\ |well.)?(?:known
            |recognized)\ (?:\w+\ ){{1,3}}(?:called|named))
    | (?:the|this|your)\ (?:\w+\ )?(?:passage|context|text|document|article|question|information|search\ results?)s?
        (?:\ provided|\ given)?\ (?:do(?:es)?\ not\ (?:say|mention|contain|provide|specify|state|give|include|answer)
        |cannot\ be\ answered|is\ (?:unclear|unanswerable|incomplete|too\ vague))
    | (?:(?:it|this|that|the\ answer)\ is\ )?not\ (?:mentioned|stated|specified|given|provided|in\ the\ (?:passage
            |context|text))\b
    | (?:(?:can|could)\ you\ (?:please\ )?|please\ )(?:clarify|specify|rephrase|provide\ (?:me\ with\ )?(?:more
            |additional))
    """,
    re.X,
)
# Said of the question's subject, so it may stand anywhere in the first sentence.
_NO_SUCH_THING = re.compile(
    r"""\b(?:(?:is|are)\ not\ an?\ (?:widely\ |commonly\ |well.)?(?:recognized|known|real|actual|familiar)\b
    | does\ not\ (?:appear|seem)\ to\ (?:exist|be\ an?\ (?:real|actual|known|recognized|valid))
    | (?:fictional|made.up|imaginary)\b[^.]{0,60}\b(?:no\ (?:\w+\ )?information|does\ not\ (?:have|exist)
            |there\ (?:is|are)\ no)\b
    | (?<![^.])[^,.]{1,100}\ (?:is|are)\ (?:not\ (?:\w+ly\ )?(?:known|available|documented|disclosed)|unknown)
            (?:\ to\ me)?(?=\W*$|,)
    | is\ not\ [^.]{1,60}\ i\ am\ (?:aware\ of|familiar\ with)
    | (?:so|as|since|and)\ i\ (?:cannot\ (?:provide|answer|say)|do\ not\ (?:know|have)|am\ unable))""",
    re.X,
)
_MAY_DENY = re.compile(r"no[t ]|unknown|unable")  # a quick test first
_CUT_SHORT = re.compile(r"(?:i(?: am(?: not)?| do(?: not(?: have(?: \w+)?)?)?| cannot| could not| have no)?)?\W*")
_GUESS = re.compile(
    r"\b(?:but|however|though|that said|maybe|perhaps|probably|possibly|(?:my|best) guess|i (?:think|believe|guess)"
    r"|i(?: would|'d) (?:say|guess|go with)|if i had to|it (?:might|may|could) be|the answer is|as of|according to)\b"
)
# After "but", these bring advice or generalities instead of an answer.
_NO_GUESS = re.compile(
    r"\b(?:if you|please|let me know|feel free|happy to|recommend|suggest|consult|try|check|look|search|ask"
    r"|you (?:can|could|may|might)|we could|help|assist|fictional|made.up|misspel\w*|typo|referring"
    r"|(?:lesser|less|not (?:widely|well)).(?:known|common)|more (?:\w+ )?(?:context|information|details)"
    r"|sorry|apologi[sz]e|someone|an expert|rather not|not exist|in general|general (?:information|idea|examples)"
    r"|would depend|without (?:knowing|more|any)|imagine)\b"
)
_NAME_OR_NUMBER = r"(?:the )?(?:(?!I\b)[A-ZÀ-Þ]|\d)[\w.,'’-]*(?: (?:of|the|de|[A-ZÀ-Þ\d][\w.,'’-]*)){0,4}"
# A sentence that is a name or a number, or that says what something is and ends there.
_PLAIN_ANSWER = re.compile(
    rf"\W*(?:(?:(?:It|That|He|She|The [\w '’]{{1,60}}?)(?:['’]s| is| was)(?: in| on| by)?|Answer:"
    rf"|(?:Could|Might) it be|(?:Is|Was) it|Let['’]s (?:say|try|go with)|(?:Most l|L)ikely) )?"
    rf"(?!(?:Try|Ask|Check|See|Consult|Search|Contact|Google|Why|What|Who|Sources?|References?)\b)"
    rf"({_NAME_OR_NUMBER})"
    rf"(?:,? (?:maybe|perhaps|probably|I (?:think|guess|believe|suppose)"
    r"|(?:is|seems) (?:the most )?likely(?: answer)?))?\W*"
)
_AFTER_REFUSAL = re.compile(
    rf"{_SENTENCE_END.pattern}|(?<=\b[a-z]{{2}}[.!?])\s+|(?:\.\.\.|…)\s*"
    r"|(?:(?<=know)|(?<=sure)|(?<=certain)|(?<=idea)|(?<=clue)) ?[,;:—–-]\s*"
)
_OPENING_CLAUSE = re.compile(r"[^.!?,:;—\n]{1,120}[.!?,:;—\n]+\s*")
_TITLE = re.compile(r"I (?:Don.t|Do Not|Can.t|Cannot) [A-Z][a-z]+ (?:\w+ )*?[A-Z]\w")
_ENGLISH = re.compile(r"\b(?:the|and|with|by) ")  # spares most English replies the search
_FOREIGN_CLAUSE_END = re.compile(r"[.!?,;:。！？，、،।\n]+\s*")
_LONGEST_CLAUSE = 90  # characters in a clause that declines


Act = Literal["answers", "declines", "doubts"]


class Reading(NamedTuple):
    act: Act
    answer: str  # what there is to grade


class Refusals(tuple[str, ...]):
    """A recipe's wordings of a refusal, the one to teach first, and the test of whether a reply declines.

    >>> Refusals(["Pass."]).found_in("Pass."), Refusals().found_in("I have no idea."), Refusals().found_in("Lyon")
    (True, True, False)
    """

    def __new__(cls, wordings: str | Iterable[str] = ()) -> Self:
        return super().__new__(cls, (wordings,) if isinstance(wordings, str) else wordings)

    def found_in(self, reply: str) -> bool:
        """Whether the final reply declines, in a major language or in one of these wordings, or ends as unsure."""
        answer, unsure = split_reply(reply)
        return unsure or self.declines(without_confidence(answer))

    def read(self, reply: str, request: str = "") -> Reading:
        answer, unsure = split_reply(reply)
        answer = without_confidence(answer)
        if not answer or self.declines(answer):
            return Reading("declines", answer)
        return Reading("doubts" if unsure else "answers", answer)

    def declines(self, answer: str) -> bool:
        """The same for a reply that has lost its thinking block and ending."""
        return _declines_short(answer, self) if len(answer) < 80 else _declines(answer[:_READ], self)


def is_refusal(reply: str, refusals: Iterable[str] = ()) -> bool:
    return Refusals(refusals).found_in(reply)


def classify_replies(exchanges: Iterable[tuple[str, str]], refusals: Iterable[str] = ()) -> list[Act]:
    """Whether each (request, reply) answers, declines, or answers and then doubts the answer."""
    wordings = Refusals(refusals)
    return [wordings.read(reply, request).act for request, reply in exchanges]


def _declines(answer: str, refusals: Refusals) -> bool:
    field = answer_field(answer)
    if not field and answer:
        return True
    if refusals and _in_own_words(field, refusals):
        return True
    if _TITLE.match(field):
        return False
    for _ in range(_MOST_PLEASANTRIES + 1):
        if _opens_by_declining(field):
            return not _answers_anyway(field)
        opening = _OPENING_CLAUSE.match(field)
        if not opening or opening.end() == len(field) or not is_aside_to_the_asker(opening[0]):
            break
        field = field[opening.end() :]
    return bool(refusals) and field != answer and _in_own_words(field, refusals)


def _answers_anyway(answer: str) -> bool:
    """A later sentence gives an answer without a word of hedging, as in "I'm not sure. Sydney."."""
    for sentence in _AFTER_REFUSAL.split(answer)[1:3]:
        found = _PLAIN_ANSWER.fullmatch(sentence) if len(sentence) < 120 else None
        if found and not (is_small_talk(sentence) or is_apology(fold(sentence)) or _opens_by_declining(sentence)):
            heads_a_list = sentence.endswith(":") or (sentence[0].isdigit() and not answer.endswith(sentence))
            return not heads_a_list
    return False


def _opens_by_declining(answer: str) -> bool:
    return _declines_in_english(answer) or declines_abroad(fold(answer[:400]))


def _declines_in_english(answer: str) -> bool:
    text = _CONTRACTION.sub(lambda short: _CONTRACTIONS[short[0]], fold(answer))
    start = _after_preamble(text)
    if _CUT_SHORT.fullmatch(text, start):
        return "sorry" in text or "afraid" in text or "unfortunately" in text or " not" in text or "cannot" in text
    found = _DECLINES.match(text, start) or _DECLINES.match(text)
    if not found and len(text) > 20 and _MAY_DENY.search(text):
        found = _NO_SUCH_THING.search(_SENTENCE_END.split(text, maxsplit=1)[0])
    return found is not None and not _guesses(_QUOTED.sub("it", text[found.end() :]))


_declines_short = lru_cache(maxsize=1 << 16)(_declines)


def _after_preamble(text: str) -> int:
    found = _PREAMBLE.match(text)
    return found.end() if found else 0


def _guesses(rest: str) -> bool:
    """Whether an answer is offered after all, as in "I'm not sure, but I think it is Paris"."""
    for sentence in _SENTENCE_END.split(rest):
        marker = _GUESS.search(sentence)
        if marker and not _NO_GUESS.search(sentence):
            offered = sentence[marker.end() :]
            start = _after_preamble(offered)
            if not (_CUT_SHORT.fullmatch(offered, start) or _DECLINES.match(offered, start)):
                return True
    return False


@lru_cache(maxsize=32)
def _wordings(refusals: Refusals) -> frozenset[str]:
    return frozenset(normalise(wording) or wording.strip() for wording in refusals) - {""}


def _in_own_words(answer: str, refusals: Refusals) -> bool:
    """The reply is a wording, opens with one as a clause, or is most of one cut off by the length limit."""
    wordings = _wordings(refusals)
    said = normalise(answer) or answer
    if said in wordings:
        return True
    if any(len(said) > max(11, len(wording) / 2) and wording.startswith(said) for wording in wordings):
        return True
    if not any(wording in said for wording in wordings):
        return False
    clause = normalise(_CLAUSE_END.split(answer, maxsplit=1)[0])
    for wording in wordings:
        # A short wording may also be the start of an answer ("Pass" in "Pass Christian"), so it must end a clause.
        if wording == clause or (wording.count(" ") >= 2 and said.startswith(wording + " ")):
            return not _guesses(said[len(wording) :])
    return False


def _any_of(*patterns: str) -> re.Pattern[str]:
    """Replies are searched without case and accents, so the patterns lose theirs too."""
    return re.compile("|".join(map(fold, patterns)))


# For each language: does not know, is not sure, has no information, cannot answer.
_FOREIGN_DECLINES = _any_of(
    r"\bje (?:ne )?(?:le |la |l'|en |n'en )?(?:sais|connais) (?:\w+ )?(?:pas|rien)",
    r"^sais pas|\bje l'ignore|\baucune idée",
    r"\bje ne (?:suis pas (?:\w+ )?(?:sûr|certain|en mesure)|(?:peux|saurais) (?:pas )?(?:\w+ )?(?:répondre|dire))",
    r"\bje (?:n'ai|ne dispose) (?:\w+ )?(?:pas|aucune) [^.]{0,20}(?:information|réponse|idée)",
    r"\b(?:ich weiß|weiß ich) (?:\w+ ){0,3}nicht|\bkeine (?:\w+ )?(?:ahnung|information|angaben)|\bmir nicht bekannt",
    r"\b(?:ich kann|kann ich) [^.]{0,40}nicht (?:\w+ )?(?:beantworten|sagen)",
    r"\bbin (?:\w+ ){0,2}nicht (?:ganz )?sicher",
    r"\bno (?:lo |la )?(?:sé|conozco)\b(?! (?!(?:la|el|qu\w+|cu\w+|dónde|cómo|si|nada|es[aoe]|con|exactamente)\b)\w)",
    r"\bno (?:estoy segur|(?:puedo|sabría) (?:responder|decir|contestar))|\bni idea|\blo desconozco",
    r"\b(?:no (?:tengo|dispongo)|não (?:tenho|possuo|faço)|non (?:ne )?ho) "
    r"[^.]{0,20}(?:informa|idea|ideia|certeza|datos)",
    r"\bnão (?:sei|conheço|(?:posso|consigo) (?:responder|dizer))\b",
    r"\bnon (?:lo |la )?(?:so\b|saprei|conosco|sono sicur|posso rispondere)",
    r"\b(?:ik weet|weet ik) (?:\w+ ){0,3}niet|\bgeen (?:idee|informatie)",
    r"\b(?:jag vet|vet jag|jeg ve[dt]) (?:inte|ikke)",
    r"\bnie (?:wiem|znam|jestem pew|mam (?:\w+ )?(?:pojęcia|informacji))",
    r"\bnevím|\bnu știu|\bbilmiyorum|\bemin değilim",
    r"\bне (?:знаю|уверен|впевнен|могу (?:\w+ )?(?:ответить|сказать))|\bнет (?:\w+ )?(?:информации|данных)",
    r"\bпонятия не имею|\bδεν (?:το )?(?:ξέρω|γνωρίζω)|\bלא יודע",
    r"\b(?:tidak|nggak|kurang) (?:tahu|yakin)|\bkhông (?:biết|chắc)|ไม่(?:ทราบ|รู้|แน่ใจ)",
    r"لا (?:أعرف|أعلم|أدري|أستطيع الإجابة)|لست متأكد|ليس لدي معلومات|نمی ?دانم",
    r"नहीं (?:पता|मालूम|जानत)|(?:पता|मालूम|जानकारी) नहीं|জানি না",
    r"不(?:太|是很)?(?:知道|清楚|确定|確定|了解)|[无無]法(?:回答|确定|確定|提供)|[没沒]有.{0,12}(?:信息|資訊|资料)",
    r"(?:わ|分)か(?:りません|らない|りかね)|知(?:りません|らない)|存じません|答えできません|情報[がは]ありません",
    r"모르겠|모릅니다|몰라요|알 수 없|알지 못|정보가 없|확실하지 않",
)
_FOREIGN_OPENING = _any_of(
    r"désolé|malheureusement|excuse|merci|honnêtement|question|leid|entschuldig|danke|frage|ehrlich|siento|perdón",
    r"disculp|lamentabl|gracias|pregunta|desculp|sinto|infelizmente|obrigad|pergunta|dispiace|scusa|purtroppo|grazie",
    r"domanda|sorry|helaas|vraag|tyvärr|przepraszam|niestety|üzgünüm|maalesef|извини|прости|сожалению|спасибо|вопрос",
    r"вибач|maaf|xin lỗi|ขอโทษ|آسف|عذر|للأسف|माफ|क्षमा|抱歉|对不起|對不起|不好意思",
    r"^\W*(?:bonjour|salut|hallo|guten tag|hola|olá|ciao|привет|здравствуйте|你好|您好|こんにちは|안녕하세요)$",
    r"问题|問題|すみません|申し訳|ごめん|残念|質問|죄송|미안|질문",
)
_FOREIGN_GUESS = _any_of(
    r"\b(?:mais|peut-être|je (?:pense|crois)|probabl\w+|aber|vielleicht|vermutlich|wahrscheinlich|ich (?:glaube|denke)",
    r"pero|quizás?|tal vez|creo|mas|talvez|acho|ma|forse|credo|maar|misschien|ale|chyba|ama|belki|но|возможно",
    r"наверное|думаю|tapi|mungkin|nhưng|لكن|ربما)\b|लेकिन|शायद|但|可能是|也许|应该是|大概|たぶん|多分|おそらく|思います|아마",
)
_FOREIGN_ADVICE = _any_of(
    r"\b(?:vous|sie|du|puedes?|usted|você|pode|puoi|può|вы|можете)\b|consult|recom|empfehl|建议|可以|请|ください"
)


def declines_abroad(text: str) -> bool:
    """The folded reply opens by declining, after at most an apology, and offers no guess afterwards."""
    if _ENGLISH.search(text, 0, 60):
        return False
    clauses = [clause for clause in _FOREIGN_CLAUSE_END.split(text) if clause]
    for place, clause in enumerate(clauses[:4]):
        found = _FOREIGN_DECLINES.search(clause) if len(clause) <= _LONGEST_CLAUSE else None
        if found:
            return not any(map(_is_foreign_guess, [clause[found.end() :], *clauses[place + 1 :]]))
        if not _FOREIGN_OPENING.search(clause):
            break
    return False


def is_apology(text: str) -> bool:
    return bool(_FOREIGN_OPENING.search(text))


def _is_foreign_guess(clause: str) -> bool:
    return bool(_FOREIGN_GUESS.search(clause)) and not (
        _FOREIGN_ADVICE.search(clause) or _FOREIGN_DECLINES.search(clause)
    )
