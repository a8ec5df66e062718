import contextlib
import csv
import io
import json
from itertools import combinations

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from data_builders.errors import InputError
from data_builders.questions import DataSettings, load_splits

seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
text = st.text("aZ07 ,;|\t\"'\né中\u2028", min_size=1, max_size=12).map(str.strip).filter(bool)
tables = st.lists(st.tuples(text.map("Why {}?".format), text), min_size=1, max_size=6)
names = st.sampled_from(
    "question answer answers aliases choices messages role content label prompt context title text value "  # noqa: SIM905
    "answerable history paragraphs qas data columns A B 0 1".split()
)
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-1, 3)
    | st.floats()
    | st.sampled_from(["", "A", "user", "['a']", "{", "²"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=4),
    max_leaves=8,
)


@seeded
@given(tables, st.sampled_from(",;\t|"), st.sampled_from(["\n", "\r\n"]), st.sampled_from(["", "\ufeff", "Quiz\n\n"]))
def test_a_written_table_reads_back(read, table, delimiter, newline, start):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator=newline).writerows([("question", "answer"), *table])
    questions = read(start + file.getvalue())
    assert [(q.question, *q.answers) for q in questions] == table
    lines = [json.dumps({"question": q, "answer": a}, ensure_ascii=False) for q, a in table]
    assert read(newline.join(lines), "q.jsonl") == read(f"[{','.join(lines)}]", "q.json") == questions


@settings(seeded, max_examples=300)
@given(values | st.dictionaries(names, values, max_size=3).map(lambda row: {"question": "Who?", **row}))
def test_any_json_is_read_or_refused(read, value):
    with contextlib.suppress(InputError):
        assert all(q.question and all(q.answers) for q in read(json.dumps(value), "q.json"))


@seeded
@given(st.binary(max_size=30) | text.map(str.encode), st.sampled_from([b"", b"question,answer\n", b'{"q": ']))
def test_any_bytes_are_read_or_refused(read, content, start):
    for name in ("q.csv", "q.tsv", "q.jsonl"):
        with contextlib.suppress(InputError):
            assert all(q.question for q in read(start + content, name))


@settings(seeded, max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 39), text), max_size=20), st.integers(1, 4), st.randoms(), st.integers(0, 9))
def test_splits_are_a_partition_by_group_whatever_the_row_order(write, repeats, group_size, random, seed):
    pairs = [(i, "x") for i in range(40)] + repeats
    rows = [{"question": f"What is {i}?", "answer": answer, "group": i // group_size} for i, answer in pairs]
    splits = load_splits(DataSettings(train=write(rows)), seed, certifies=True)
    random.shuffle(rows)
    assert load_splits(DataSettings(train=write(rows)), seed, certifies=True) == splits
    parts = [splits.train, splits.validation, splits.calibration, splits.tests["test"]]
    assert sorted(q.question for part in parts for q in part) == sorted({row["question"] for row in rows})
    for one, other in combinations(parts, 2):
        assert one and other and not {q.group for q in one} & {q.group for q in other}
