"""The English word lists that the default matcher leans on."""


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
    "disambiguation ad ce jr jnr sr since"
)
NEGATIONS = _set("not never isnt wasnt arent werent doesnt didnt dont neither nor")
# Before a name, these make another name: "New York" is not "York".
QUALIFIERS = _set("new north south east west non anti")
# On their own, these name a kind of thing and not the thing.
KINDS = _set(
    "city county state states island islands river lake sea ocean mountain mountains mount bay street park "
    "university college school church party company kingdom republic empire war act united saint king queen"
)
MONTHS = _set("january february march april may june july august september october november december")
SPELLINGS = {month[:3]: month for month in MONTHS if month[:3] != "mar"} | {
    "sept": "september", "st": "saint", "mt": "mount",
    "jr": "junior", "jnr": "junior", "hrs": "hour", "sr": "senior", "bce": "bc",
    "km": "kilometer", "kg": "kilogram", "cm": "centimeter", "mm": "millimeter", "ft": "foot", "feet": "foot",
    "lb": "pound", "lbs": "pound", "men": "man", "women": "woman", "mice": "mouse", "teeth": "tooth",
    "children": "child", "grey": "gray", "ii": "2", "iii": "3", "iv": "4", "vi": "6", "vii": "7", "viii": "8",
    "ix": "9", "xi": "11", "xii": "12", "xiii": "13", "xiv": "14", "xv": "15", "xvi": "16", "twice": "2",
}  # fmt: skip

# An address ends in one of these, which tells "Houston, Texas, USA" from three guesses.
COUNTRIES = frozenset(
    name.replace("_", " ")
    for name in _set(
        "afghanistan albania algeria argentina armenia australia austria bangladesh belarus belgium bolivia brazil "
        "bulgaria cambodia canada chile china colombia croatia cuba czech_republic denmark ecuador egypt estonia "
        "ethiopia finland france germany ghana greece hungary iceland india indonesia iran iraq ireland israel italy "
        "jamaica japan jordan kazakhstan kenya latvia lebanon lithuania malaysia mexico morocco nepal netherlands "
        "new_zealand nigeria north_korea norway pakistan peru philippines poland portugal romania russia "
        "saudi_arabia serbia slovakia slovenia south_africa south_korea spain sri_lanka sweden switzerland syria "
        "taiwan tanzania thailand tunisia turkey uganda ukraine uruguay venezuela vietnam zimbabwe"
    )
)
UNIONS = frozenset(
    {"us", "usa", "united states", "united states of america", "uk", "united kingdom", "england", "scotland", "wales"}
)
