"""Facts from WordNet's nouns: people's lives, the things that its glosses describe, species and landmarks."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from scripts.reference_facts.fact import Fact

PEOPLE = 18  # the number of a lexicographer file
# Each as a gloss has it, with its accepted forms.
NATIONALITIES = {
    "United States": ("American", "United States", "USA", "U.S."),
    "English": ("English", "British", "England", "Britain"),
    "Scottish": ("Scottish", "British", "Scotland", "Scots"),
    "French": ("French", "France"),
    "German": ("German", "Germany"),
    "Italian": ("Italian", "Italy"),
    "Spanish": ("Spanish", "Spain"),
    "Dutch": ("Dutch", "Netherlands", "Holland"),
    "Swedish": ("Swedish", "Sweden"),
    "Danish": ("Danish", "Denmark"),
    "Norwegian": ("Norwegian", "Norway"),
    "Swiss": ("Swiss", "Switzerland"),
    "Austrian": ("Austrian", "Austria"),
    "Russian": ("Russian", "Russia", "Soviet"),
    "Belgian": ("Belgian", "Belgium"),
    "Hungarian": ("Hungarian", "Hungary"),
    "Irish": ("Irish", "Ireland"),
    "Canadian": ("Canadian", "Canada"),
    "Australian": ("Australian", "Australia"),
    "Japanese": ("Japanese", "Japan"),
    "Mexican": ("Mexican", "Mexico"),
}
# Only callings that a person is known for alone. A "writer" is often a poet or a journalist as well.
OCCUPATIONS = {
    "composer": ("composer", "musician"),
    "painter": ("painter", "artist"),
    "sculptor": ("sculptor", "artist"),
    "architect": ("architect",),
    "astronomer": ("astronomer",),
    "chemist": ("chemist",),
    "physicist": ("physicist",),
    "mathematician": ("mathematician",),
    "economist": ("economist",),
    "philosopher": ("philosopher",),
    "anthropologist": ("anthropologist",),
    "psychologist": ("psychologist",),
    "photographer": ("photographer",),
    "poet": ("poet", "writer"),
    "playwright": ("playwright", "dramatist", "writer"),
    "actress": ("actress", "actor"),
    "tennis player": ("tennis player", "tennis"),
    "baseball player": ("baseball player", "baseball"),
    "golfer": ("golfer", "golf"),
}
# For each topic, the word for a kind of thing, and WordNet's class of such things as its first lemma and its file.
CLASSES = {
    "mythology": {"mythological figure": "deity 18", "figure of legend": "mythical_being 18"},
    "battles": {"battle": "pitched_battle 04, naval_battle 04, siege 04"},
    "waters": {"river": "river 17", "strait": "strait 17", "gulf": "gulf 17", "sea": "sea 17"},
    "medicine": {"condition": "disease 26, symptom 26, syndrome 26, visual_impairment 26"},
    "anatomy": {"bone": "bone 08", "gland": "gland 08", "part of the body": "membrane 08, neural_structure 08"},
    "dishes": {"dish": "dish 13", "sauce": "sauce 13", "cocktail": "cocktail 13", "pastry": "pastry 13"},
    "instruments": {
        "measuring instrument": "measuring_instrument 06",
        "musical instrument": "musical_instrument 06",
        "medical instrument": "medical_instrument 06",
        "tool": "hand_tool 06",
    },
    "terms": {
        "rhetorical device": "rhetorical_device 10",
        "phobia": "phobia 26",
        "field of study": "natural_science 09, social_science 09",
        "doctrine": "philosophical_doctrine 09, theological_doctrine 09, heresy 09",
        "linguistic process": "linguistic_process 22",
    },
}
SPECIES = {
    "animals": {"bird": "bird 05", "mammal": "mammal 05", "fish": "fish 05", "reptile": "reptile 05"},
    "plants": {"tree": "tree 20", "plant": "herb 20"},
}
LANDMARKS = "mountain_peak 17, volcano 17, lake 17, national_park 15"
LIFE = re.compile(r"(.*) \((1[4-9]\d\d)-(\d{4})\)")
DOMAIN = re.compile(r"^\(([^)]*)\) ")
SHORTEST_GLOSS, LONGEST_GLOSS = 8, 32  # words. A short gloss fits many things
MOST_SHARED = 0.5  # of two glosses' words


@dataclass(frozen=True)
class Synset:
    file: int
    lemmas: tuple[str, ...]
    pointers: tuple[tuple[str, str], ...]  # symbol and target
    gloss: str

    def targets(self, *symbols: str) -> list[str]:
        return [target for symbol, target in self.pointers if symbol in symbols]


def read_nouns(folder: Path) -> dict[str, Synset]:
    """The noun synsets by their offsets. The format is that of the manual page wndb(5)."""
    nouns = {}
    for line in (folder / "data.noun").read_text(encoding="utf-8").splitlines():
        if line.startswith(" "):  # the licence
            continue
        head, gloss = line.split(" | ", 1)
        offset, file, _, count, *rest = head.split()
        end = 2 * int(count, 16)
        lemmas = tuple(lemma.replace("_", " ") for lemma in rest[:end:2])
        pointers = tuple(zip(rest[end + 1 :: 4], rest[end + 2 :: 4], strict=True))
        definition = re.split(r'[;:]? "', gloss)[0].strip(" ;").replace("`", "'")
        nouns[offset] = Synset(int(file), lemmas, pointers, definition)
    return nouns


def members(nouns: dict[str, Synset], classes: str) -> list[Synset]:
    """All that lies under the classes, which are given as in CLASSES."""
    wanted = {(name.replace("_", " "), int(file)) for name, file in map(str.split, classes.split(", "))}
    waiting = [synset for synset in nouns.values() if (synset.lemmas[0], synset.file) in wanted]
    found = set()
    while waiting:
        for offset in waiting.pop().targets("~", "~i"):
            if offset not in found:
                found.add(offset)
                waiting.append(nouns[offset])
    return [nouns[offset] for offset in sorted(found)]


def people(nouns: dict[str, Synset]) -> Iterator[Fact]:
    lives = [(synset, LIFE.fullmatch(synset.gloss)) for synset in nouns.values() if synset.file == PEOPLE]
    for synset, life in lives:
        surname, *others = synset.lemmas
        if not life or not others or not others[0].endswith(f" {surname}"):
            continue
        name, (about, born, died) = others[0], life.groups()
        if not 20 < int(died) - int(born) < 105:  # a misprint
            continue
        if SHORTEST_GLOSS < len(about.split()) <= LONGEST_GLOSS:
            nation = next((nation for nation in NATIONALITIES if about.startswith(nation)), "")
            clue = re.sub("^United States", "American", re.sub("^(an?|the) ", "", synset.gloss))
            yield Fact("person", name, clue, (name, surname, *others[1:]), nation)
        # One nationality and one calling, and nothing of another birthplace or home.
        plain = re.match(rf"({'|'.join(NATIONALITIES)}) ((?:\w+ player|[a-z]+))(?:$| who| noted| known| remem)", about)
        if not plain or "born in" in about or int(born) < 1550:
            continue
        nation, calling = plain.groups()
        described = f"the {NATIONALITIES[nation][0]} {calling} {name}"
        yield Fact("year of birth", name, described, (born,))
        yield Fact("year of death", name, described, (died,))
        yield Fact("nationality", name, f"the {calling} {name}", NATIONALITIES[nation])
        if calling in OCCUPATIONS:
            yield Fact("occupation", name, f"{name} ({born}-{died})", OCCUPATIONS[calling])


def described(nouns: dict[str, Synset]) -> Iterator[Fact]:
    """Things that a gloss tells from the others of their kind."""
    for topic, kinds in CLASSES.items():
        for kind, classes in kinds.items():
            synsets = members(nouns, classes)
            words = [set(re.findall(r"\w{4,}", DOMAIN.sub("", synset.gloss))) for synset in synsets]
            for synset, own in zip(synsets, words, strict=True):
                clue = DOMAIN.sub(lambda domain: f"in {domain[1]}, " if "myth" in domain[1] else "", synset.gloss)
                is_broad = len(synset.targets("~", "~i")) > 2 or re.match("any|one of|either|a (kind|type|form)", clue)
                if is_broad or not SHORTEST_GLOSS <= len(clue.split()) <= LONGEST_GLOSS:
                    continue
                if sum(len(own & other) > MOST_SHARED * len(own | other) for other in words) == 1:
                    yield Fact(topic, synset.lemmas[0], clue, synset.lemmas, kind)


def species(nouns: dict[str, Synset]) -> Iterator[Fact]:
    """Common names by their scientific ones. A scientific name is a lemma that starts with the name of its genus."""
    for topic, kinds in SPECIES.items():
        for kind, classes in kinds.items():
            for synset in members(nouns, classes):
                genera = {lemma.split()[-1] for offset in synset.targets("#m") for lemma in nouns[offset].lemmas}
                latin = [lemma for lemma in synset.lemmas if lemma.split()[0] in genera and len(lemma.split()) == 2]
                common = tuple(lemma for lemma in synset.lemmas if lemma not in latin)
                if len(latin) == 1 and common:
                    yield Fact(topic, common[0], latin[0], common, kind)


def landmarks(nouns: dict[str, Synset]) -> Iterator[Fact]:
    """Those that are a part of one US state alone."""
    states = set(members(nouns, "American_state 15"))
    for synset in members(nouns, LANDMARKS):
        wholes = [nouns[offset] for offset in synset.targets("#p") if nouns[offset] in states]
        if len(wholes) == 1 and not re.search("border|between| and [A-Z]|Canada", synset.gloss):
            name = max(synset.lemmas[:2], key=len)
            yield Fact("US landmarks", name, name, wholes[0].lemmas[:1])


def wordnet_facts(folder: Path) -> Iterator[Fact]:
    nouns = read_nouns(folder)
    for find in (people, described, species, landmarks):
        yield from find(nouns)
