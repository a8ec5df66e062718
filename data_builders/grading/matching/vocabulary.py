"""The word lists that the default matcher leans on. They are English, apart from negations and yes and no."""


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


FUNCTION_WORDS = _set(
    "a an the of in on at to for from by with and or as into is are was were be been being am do does did has have "
    "had it its this that these those he she they his her their him them we us our you your i me my who whom what "
    "which when where how there"
)
# Words that a reference answer can lose and still be the same answer.
DISPENSABLE = _set(
    "about around approximately roughly nearly almost circa between during near within usually typically mainly "
    "primarily mr mrs ms dr sir dame lord president general colonel captain inc ltd co corporation company "
    "disambiguation ad ce jr jnr sr since more than over"
)
NEGATIONS = _set(
    "not never isnt wasnt arent werent doesnt didnt dont cannot cant wont hasnt havent neither nor "
    "nicht kein keine pas nao niet inte ikke nie не"
)
AUXILIARIES = _set("can could will would should may might must")
STANCES = dict.fromkeys(_set("yes yeah yep true oui ja si sim да 是 예 네"), True) | dict.fromkeys(
    _set("no nope false non nein nao nee нет 不 否 아니요"), False
)
# Before a name, these make another name: "New York" is not "York".
QUALIFIERS = _set("new north south east west non anti equatorial")
# On their own, these name a kind of thing and not the thing.
KINDS = _set(
    "city county state states island islands river lake sea ocean mountain mountains mount bay street park "
    "university college school church party company kingdom republic empire war act united saint king queen"
)
MONTH_NAMES = "january february march april may june july august september october november december".split()  # noqa: SIM905
MONTHS = frozenset(MONTH_NAMES)
CURRENCIES = {
    "$": "dollar", "usd": "dollar", "dollar": "dollar", "€": "euro", "eur": "euro", "euro": "euro", "£": "pound",
    "gbp": "pound", "¥": "yen", "yen": "yen", "₹": "rupee", "rupee": "rupee",
}  # fmt: skip
SPELLINGS = {month[:3]: month for month in MONTHS if month[:3] != "mar"} | {
    "sept": "september", "st": "saint", "mt": "mount",
    "jr": "junior", "jnr": "junior", "hrs": "hour", "sr": "senior", "bce": "bc",
    "km": "kilometer", "kg": "kilogram", "cm": "centimeter", "mm": "millimeter", "ft": "foot", "feet": "foot",
    "lb": "pound", "lbs": "pound", "men": "man", "women": "woman", "mice": "mouse", "teeth": "tooth",
    "children": "child", "grey": "gray", "ii": "2", "iii": "3", "iv": "4", "vi": "6", "vii": "7", "viii": "8",
    "ix": "9", "xi": "11", "xii": "12", "xiii": "13", "xiv": "14", "xv": "15", "xvi": "16", "twice": "2",
}  # fmt: skip

# Each line holds words that exclude one another; those joined by "/" mean the same.
_CONTRASTS = """
    north/northern south/southern east/eastern west/western central
    upper middle lower
    left right
    inner/internal outer/external
    superior inferior
    anterior/front posterior/rear
    major minor
    sharp flat
    elder/senior/sr younger/junior/jr
    old new
    early mid late
    positive negative
    male female
    bc/bce ad/ce
    before/prior after
    more/over/above/greater/least less/under/below/fewer/lesser/most
    maximum/highest minimum/lowest
    high low
    large/big small
    long short
    hot cold
    acute chronic
    direct indirect alternating
    spring summer autumn/fall winter
    red orange yellow green blue purple black white brown
    alpha beta gamma delta
"""


def _rivals(table: str) -> dict[str, frozenset[str]]:
    rivals: dict[str, frozenset[str]] = {}
    for line in table.strip().splitlines():
        everyone = frozenset(line.replace("/", " ").split())
        for synonyms in line.split():
            rivals |= dict.fromkeys(synonyms.split("/"), everyone.difference(synonyms.split("/")))
    return rivals


CONTRASTS = _rivals(_CONTRASTS)

# The endings of a field and of those who work in it.
FIELD_ENDINGS = (
    ("tics", "tician"), ("usic", "usician"), ("ics", "icist"), ("ics", "ist"), ("ics", ""), ("y", "ist"), ("y", "er"),
    ("y", "ian"), ("ry", ""), ("ry", "er"), ("ure", ""), ("ure", "or"), ("ism", "ist"), ("ing", "er"), ("ing", "or"),
    ("ing", ""), ("ence", "entist"), ("law", "lawyer"), ("art", "artist"), ("gery", "geon"), ("ition", "er"),
    ("medicine", "physician"), ("medicine", "doctor"), ("literature", "writer"),
)  # fmt: skip
FIELD_WORDS = _set(
    "field area discipline subject domain profession occupation job career work living specialty study known famous"
)

# An address ends in one of these, which tells "Houston, Texas, USA" from three guesses.
COUNTRIES = frozenset(
    name.replace("_", " ")
    for name in _set(
        "afghanistan albania algeria andorra angola argentina armenia australia austria azerbaijan bahamas bahrain "
        "bangladesh barbados belarus belgium belize benin bhutan bolivia bosnia botswana brazil brunei bulgaria "
        "burkina_faso burundi cambodia cameroon canada chad chile china colombia congo costa_rica croatia cuba cyprus "
        "czech_republic czechia denmark djibouti dominican_republic ecuador egypt el_salvador eritrea estonia "
        "eswatini ethiopia fiji finland france gabon gambia germany ghana greece guatemala guinea guyana haiti "
        "honduras hungary iceland india indonesia iran iraq ireland israel italy ivory_coast jamaica japan jordan "
        "kazakhstan kenya kosovo kuwait kyrgyzstan laos latvia lebanon lesotho liberia libya lithuania luxembourg "
        "madagascar malawi malaysia mali malta mauritania mauritius mexico moldova mongolia montenegro morocco "
        "mozambique myanmar namibia nepal netherlands new_zealand nicaragua niger nigeria north_korea north_macedonia "
        "norway oman pakistan panama papua_new_guinea paraguay peru philippines poland portugal qatar romania russia "
        "rwanda saudi_arabia senegal serbia sierra_leone singapore slovakia slovenia somalia south_africa south_korea "
        "south_sudan spain sri_lanka sudan suriname sweden switzerland syria taiwan tajikistan tanzania thailand togo "
        "tunisia turkey turkmenistan uganda ukraine united_arab_emirates uruguay uzbekistan venezuela vietnam yemen "
        "zambia zimbabwe "
    )
)
UNIONS = frozenset(
    {"us", "usa", "united states", "united states of america", "uk", "united kingdom", "england", "scotland", "wales"}
)
