"""Make the bundled `geography_passages` and `cities` from `geography`: python -m scripts.make_city_texts"""

import re
from collections import Counter

from data_builders.files import read_jsonl, write_jsonl
from data_builders.questions.sources import BUNDLED
from data_builders.records import stable_hash
from scripts.make_geography import WITH_ARTICLE, WORDINGS

CITIES, PER_COUNTRY = 600, 25
REFERENCE = (
    "{city} is a city in {country}. It lies in {continent}. "
    "The capital of the country is {capital}. The local currency is the {currency}."
)
STATEMENTS = {
    "country": ("{0} is a city in {1}.", "The city of {0} lies in {1}.", "{0} is one of the cities of {1}."),
    "US state": ("{0} is a city in the US state of {1}.", "The American city of {0} lies in {1}."),
    "capital": ("{1} is the capital of {0}.", "The capital city of {0} is {1}."),
    "currency": ("The currency of {0} is the {1}.", "People in {0} pay with the {1}."),
    "continent": ("{0} is a country in {1}.", "{0} lies on the continent of {1}."),
}


def facts():
    """Each question's topic, subject and main answer."""
    for row in read_jsonl(BUNDLED["geography"]):
        before, after = WORDINGS[row["topic"]][0].split("{}")
        yield row["topic"], row["question"].removeprefix(before).removesuffix(after), row["answers"][0]


def with_article(country):
    return f"the {country}" if WITH_ARTICLE.search(country) else country


def city_facts():
    """Cities, the largest first, with their country and all that is known of it."""
    known = {(topic, subject): answer for topic, subject, answer in facts()}
    for topic, city, country in facts():
        about = {name: known.get((name, with_article(country))) for name in ("continent", "capital", "currency")}
        if topic == "country" and all(about.values()):
            yield {"city": city, "country": with_article(country), **about}


def passages():
    for topic, subject, answer in facts():
        options = STATEMENTS[topic]
        text = options[stable_hash(subject) % len(options)].format(
            subject, with_article(answer) if topic == "country" else answer
        )
        yield {"id": f"{re.sub('^the ', '', subject)} ({topic})", "passage": text[0].upper() + text[1:]}


def cities():
    seen = Counter()
    for fact in city_facts():
        seen[fact["country"]] += 1
        if seen[fact["country"]] <= PER_COUNTRY and fact["city"] != fact["capital"]:
            yield {"question": f"Tell me about the city of {fact['city']}.", "answer": REFERENCE.format(**fact)}


if __name__ == "__main__":
    print(write_jsonl(BUNDLED["geography_passages"], passages()), "passages")
    print(write_jsonl(BUNDLED["cities"], list(cities())[:CITIES]), "cities")
