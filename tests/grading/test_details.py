"""A paragraph's details are wrong only where the reference says otherwise."""

import pytest

from data_builders.doubt import whole_sentences
from data_builders.grading import DOUBT
from data_builders.grading.details import check_details
from data_builders.paragraphs import DetailCount, checked_sentences, count_details, subjects
from data_builders.records import Question, Reply

PAINTER = (
    "Berthe Morisot (1841-1895) was a French painter, born on January 14, 1841 in Bourges, France. "
    "She painted The Cradle in 1872."
)
CITY = "Tolyatti is a city in Russia, on the Volga, with a population of 680,000. It was founded in 1737."
NOVEL = "Middlemarch is a novel by the English author George Eliot, written from 1869 and published in 1872."
PEAK = "Lhotse, in Nepal and China, is 8,516 metres (27,940 feet) high."


def checked(reference, reply, asked="Tell me about it."):
    sentences = check_details(whole_sentences(Reply(reply)), reference, asked)
    return [{detail.value for one in sentences for detail in getattr(one, side)} for side in ("right", "wrong")]


@pytest.mark.parametrize(
    ("reference", "reply", "right", "wrong"),
    [
        (PAINTER, "Morisot (1841–1899) was a Belgian painter.", {"1841"}, {"1899", "Belgium"}),
        (PAINTER, "Morisot (14 January 1841 - 2 March 1895) was French.", {"1841", "1895", "France"}, set()),
        (PAINTER, "A painter. Born on 2nd June 1841 in Lyon, she died in 1895.", {"1841", "1895"}, {"June 2", "Lyon"}),
        (PAINTER, "She painted Summer's Day in 1879, and was taught by Corot.", set(), set()),
        (PAINTER, "She was born in 1841. Her daughter was born in 1878.", {"1841"}, set()),
        (PAINTER, "Sure, I'd be glad to. Here goes:\n\n1. Morisot was an Italian painter.", set(), {"Italy"}),
        (PAINTER, "She lived from 1841 to 1890, and was born in Old-Bourges.", {"1841", "Old-Bourges"}, {"1890"}),
        (CITY, "Tolyatti is a Russian city with a population of about 700,000.", {"Russia", "700,000"}, set()),
        (CITY, "In Ukraine. Founded in 1964, population of 2 million.", set(), {"Ukraine", "1964", "2 million"}),
        (CITY, "It is a city. It trades with Kazakhstan, 300 km away.", set(), set()),
        (NOVEL, "It is an 1872 novel by the British writer Eliot.", {"1872", "United Kingdom", "Eliot"}, set()),
        (NOVEL, "It is a novel by Jane Austen, published in 1815.", set(), {"Jane Austen", "1815"}),
        (PEAK, "It is a mountain in China, 8,500 meters (21,000 feet) high.", {"China", "8,500"}, {"21,000"}),
    ],
)  # fmt: skip
def test_which_details_are_right_and_which_wrong(reference, reply, right, wrong):
    assert checked(reference, reply) == [right, wrong]


def test_what_the_request_says_earns_nothing():
    assert checked(PAINTER, "She was French.", asked="Who was the French painter Morisot?") == [set(), set()]


def test_sentences_make_up_the_reply_and_end_at_no_initial_or_list_number():
    said = [
        "J. S. Bach lived in St. Blasius.",
        "\n\nFacts:\n1. He played.",
        '\n2. He wrote "Air."',
        " It is 4.5 minutes.",
    ]
    assert whole_sentences(Reply("".join(said) + " And th", cut=True)) == said


@pytest.mark.parametrize("doubt", [f" {DOUBT}", " Mind you,"])
def test_a_doubt_withdraws_the_sentence_before_it_and_no_other(doubt):
    reply = Reply(f"Morisot was a French painter. She was born in 1850 in Bourges.{doubt}", cut=True)
    assert count_details(checked_sentences(Question("", "Who?", (PAINTER,)), reply)) == DetailCount(1, 0, 1, 1)


def test_no_bundled_reference_contradicts_itself_and_held_out_subjects_are_not_trained_on():
    trained, held_out = subjects(), subjects(held_out=True)
    assert len(trained) > 900 and len(held_out) > 150
    assert not {question.id for question in trained} & {question.id for question in held_out}
    counts = [count_details(checked_sentences(question, Reply(question.target))) for question in trained]
    assert sum(count.wrong for count in counts) == 0 and sum(count.right for count in counts) > 2 * len(trained)
