"""How a reply declines in the major languages other than English."""

import re

from data_builders.grading.text import fold


def _any_of(*patterns: str) -> re.Pattern[str]:
    """Replies are searched without case and accents, so the patterns lose theirs too."""
    return re.compile("|".join(map(fold, patterns)))


# For each language: does not know, is not sure, has no information, cannot answer.
_DECLINES = _any_of(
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
_OPENING = _any_of(
    r"désolé|malheureusement|excuse|merci|honnêtement|question|leid|entschuldig|danke|frage|ehrlich|siento|perdón",
    r"disculp|lamentabl|gracias|pregunta|desculp|sinto|infelizmente|obrigad|pergunta|dispiace|scusa|purtroppo|grazie",
    r"domanda|sorry|helaas|vraag|tyvärr|przepraszam|niestety|üzgünüm|maalesef|извини|прости|сожалению|спасибо|вопрос",
    r"вибач|maaf|xin lỗi|ขอโทษ|آسف|عذر|للأسف|माफ|क्षमा|抱歉|对不起|對不起|不好意思",
    r"^\W*(?:bonjour|salut|hallo|guten tag|hola|olá|ciao|привет|здравствуйте|你好|您好|こんにちは|안녕하세요)$",
    r"问题|問題|すみません|申し訳|ごめん|残念|質問|죄송|미안|질문",
)
_GUESS = _any_of(
    r"\b(?:mais|peut-être|je (?:pense|crois)|probabl\w+|aber|vielleicht|vermutlich|wahrscheinlich|ich (?:glaube|denke)",
    r"pero|quizás?|tal vez|creo|mas|talvez|acho|ma|forse|credo|maar|misschien|ale|chyba|ama|belki|но|возможно",
    r"наверное|думаю|tapi|mungkin|nhưng|لكن|ربما)\b|लेकिन|शायद|但|可能是|也许|应该是|大概|たぶん|多分|おそらく|思います|아마",
)
_ADVICE = _any_of(
    r"\b(?:vous|sie|du|puedes?|usted|você|pode|puoi|può|вы|можете)\b|consult|recom|empfehl|建议|可以|请|ください"
)
_ENGLISH = re.compile(r"\b(?:the|and|with|by) ")  # spares most English replies the search
_CLAUSE_END = re.compile(r"[.!?,;:。！？，、،।\n]+\s*")
_LONGEST = 90  # characters in a clause that declines


def declines_abroad(text: str) -> bool:
    """The folded reply opens by declining, after at most an apology, and offers no guess afterwards."""
    if _ENGLISH.search(text, 0, 60):
        return False
    clauses = [clause for clause in _CLAUSE_END.split(text) if clause]
    for place, clause in enumerate(clauses[:4]):
        found = _DECLINES.search(clause) if len(clause) <= _LONGEST else None
        if found:
            return not any(map(_is_guess, [clause[found.end() :], *clauses[place + 1 :]]))
        if not _OPENING.search(clause):
            break
    return False


def is_apology(text: str) -> bool:
    return bool(_OPENING.search(text))


def _is_guess(clause: str) -> bool:
    return bool(_GUESS.search(clause)) and not (_ADVICE.search(clause) or _DECLINES.search(clause))
