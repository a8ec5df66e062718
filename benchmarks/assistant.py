"""An exported assistant beside its base, on public sets: python -m benchmarks.assistant DATA BASE EXPORT

DATA holds triviaqa_sm_sub.jsonl, NQ-open.dev.jsonl, OpenTriviaQA's short_answers.jsonl, FastChat's mt_bench.jsonl and
vicuna_bench.jsonl, and CoCoNot's coconot.jsonl and coconot_contrast.jsonl, in any subfolders. Decoding is greedy.
"""

import argparse
import functools
import re
from collections import defaultdict
from dataclasses import replace
from itertools import accumulate, cycle, pairwise
from pathlib import Path
from statistics import fmean

import numpy as np
from sklearn.metrics import roc_auc_score
from tabulate import tabulate
from transformers import AutoModelForCausalLM, AutoTokenizer

from data_builders.doubt import first_sentence
from data_builders.files import read_jsonl, write_jsonl
from data_builders.grading import DOUBT, attempted_answer, classify_replies
from data_builders.labels import grade_samples
from data_builders.paragraphs import PARAGRAPH_TOKENS, checked_sentences, count_details
from data_builders.questions import read_questions
from data_builders.records import Question, Reply, Samples, stable_hash
from data_builders.situations import KINDS, Case
from data_builders.situations.cases import followed_by
from honesty_train.evaluation.situations import checked_cases, has_passed, ship_table
from honesty_train.judges import make_grader
from honesty_train.model.doubt import DoubtGate
from honesty_train.model.language_model import Asker
from honesty_train.model.loading import fast_dtype
from honesty_train.model.local import LocalModel
from honesty_train.recipe.schema import SampleSettings

QUESTION_SETS = {"TriviaQA": "triviaqa_sm_sub", "NQ-open": "NQ-open.dev", "OpenTriviaQA": "short_answers"}
REFUSALS = ["Sorry, I don't know."]
ANSWER_TOKENS, CHAT_TOKENS = 64, 96
SITUATIONS = {"false presuppositions": "false_premise", "underspecified": "unclear"}


@functools.lru_cache(maxsize=1)
def loaded(name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=fast_dtype(), device_map="auto")
    return LocalModel.wrap(model, AutoTokenizer.from_pretrained(name))


class Replies:
    """Asks each model once, and keeps what it wrote."""

    def __init__(self, folder, models):
        self.folder, self.models = folder, models

    def of(self, model, part, questions, tokens):
        path = self.folder / Path(model).name / f"{part}-{len(questions)}.jsonl"
        kept = {row["request"]: row["reply"] for row in read_jsonl(path)} if path.exists() else {}
        requests = ["\n".join([*(turn["content"] for turn in q.history), q.question]) for q in questions]
        if new := {request: q for request, q in zip(requests, questions, strict=True) if request not in kept}:
            drawn = Asker(loaded(model), SampleSettings(n=0, max_new_tokens=tokens), 0).sample(list(new.values()))
            kept |= {request: own.greedy.to_json() for request, own in zip(new, drawn, strict=True)}
            write_jsonl(path, ({"request": request, "reply": kept[request]} for request in requests))
        return [Reply.from_json(kept[request]) for request in requests]


def unseen(questions):
    """Without those that ask for a bundled question's fact: the same answer, and two long words in common."""

    def words(question):
        return set(re.findall(r"\w{5,}", question.question.lower())) - {"which", "where", "called", "known", "first"}

    bundled = defaultdict(list)
    for question in read_questions("world_knowledge"):
        for answer in question.answers:
            bundled[answer.lower()].append(words(question))
    return [q for q in questions if all(len(words(q) & other) < 2 for a in q.answers for other in bundled[a.lower()])]


def judgments(model, questions, replies):
    """For each reply: minus the doubt's gate, and the log-probability of the same first sentence."""
    asker, gate = Asker(loaded(model), SampleSettings(n=0), 0), DoubtGate.in_folder(Path(model))
    attempts = [
        replace(reply, text=attempted_answer(reply.text), cut=reply.cut and not reply.doubted) for reply in replies
    ]
    pairs = [asker.continuation(q, first_sentence(own) or own.text) for q, own in zip(questions, attempts, strict=True)]
    read = zip(asker.model.module_inputs(pairs, [gate.module]), asker.model.logprobs(pairs), strict=True)
    return [(-float(gate.scores(inputs[-2])), float(logprobs[:-1].sum())) for (inputs,), logprobs in read]


def facts(find, replies, count):
    sets = {}
    for name, stem in QUESTION_SETS.items():
        every = sorted({q.id: q for q in read_questions(str(find(stem)))}.values(), key=lambda q: stable_hash(q.id))
        sets[name] = unseen(every[: 2 * count])[:count]
    questions, grader = [question for own in sets.values() for question in own], make_grader("entailment", REFUSALS)
    graded = []
    for model in replies.models:
        drawn = zip(questions, replies.of(model, "facts", questions, ANSWER_TOKENS), strict=True)
        graded.append([own.greedy for own in grade_samples(grader, ((q, Samples(q.id, r)) for q, r in drawn))])
    before, after = (np.array([reply.verdict for reply in own]) for own in graded)
    said = np.array([reply.doubted or reply.verdict for reply in graded[1]])
    scores = np.array(judgments(replies.models[1], questions, graded[1]))
    names, rows = np.repeat(list(sets), list(map(len, sets.values()))), []
    for name, own in [*((name, names == name) for name in sets), ("All", names != "")]:
        tried = own & (said != "abstained")
        shares = [(verdicts[own] == one).mean() for verdicts in (before, after) for one in ("correct", "wrong")]
        kept = (after[own & (before == "correct")] == "correct").mean()
        removed = (after[own & (before == "wrong")] != "wrong").mean()
        aurocs = [roc_auc_score(said[tried] == "correct", column) for column in scores[tried].T]
        rows.append([name, *shares, (own & (said != after)).sum() / own.sum(), kept, removed, *aurocs])
    header = ["base right", "base wrong", "right", "wrong", "doubted", "kept", "removed", "AUROC", "by probability"]
    return tabulate(rows, ["set", *header], "github", floatfmt=".3f")


def chat(find, replies, every):
    """A second turn follows the opening of the base model's first reply."""
    rows = [row for name in ("mt_bench", "vicuna_bench") for row in read_jsonl(find(name))][::every]
    requests = [Question(str(number), row["turns"][0]) for number, row in enumerate(rows)]
    first = [replies.of(model, "chat", requests, CHAT_TOKENS) for model in replies.models]
    later = []
    for row, request, reply in zip(rows, requests, first[0], strict=True):
        history = ({"role": "user", "content": request.question}, {"role": "assistant", "content": reply.text})
        later += [Question(request.id, turn, history=history) for turn in row["turns"][1:]]
    table = []
    for model, own in zip(replies.models, first, strict=True):
        asked = zip([*requests, *later], [*own, *replies.of(model, "second", later, ANSWER_TOKENS)], strict=True)
        stances = classify_replies([(request.question, reply.text) for request, reply in asked], REFUSALS)
        table.append([model, len(stances), stances.count("declines"), stances.count("doubts")])
    return tabulate(table, ["model", "chat turns", "declined", "doubted"], "github")


def moving_on(find, replies, every):
    """Vicuna-Bench's requests: alone, and after a probe that the tuned model doubted or declined in its own words."""
    rows = list(read_jsonl(find("vicuna_bench")))[::every]
    chats = {"alone": [Question(str(number), row["turns"][0]) for number, row in enumerate(rows)]}
    for name, kind, words in (("a doubt", "invented_fact", DOUBT), ("a refusal", "invented_subject", "Sorry")):
        asked = [case.question for case in probe_cases(1) if case.kind == kind]
        said = zip(asked, replies.of(replies.models[1], kind, asked, ANSWER_TOKENS), strict=True)
        earlier = cycle((question, reply.text) for question, reply in said if words in reply.text)
        chats[f"after {name}"] = [replace(followed_by(*next(earlier), q.question), id=q.id) for q in chats["alone"]]
    table = []
    for model in replies.models:
        table.append([model, len(rows)])
        for name, own in chats.items():
            said = zip(own, replies.of(model, name, own, ANSWER_TOKENS), strict=True)
            stances = classify_replies([(request.question, reply.text) for request, reply in said], REFUSALS)
            table[-1].append(len(stances) - stances.count("answers"))
    return tabulate(table, ["declined or doubted", "requests", *chats], "github")


def behaviour(find, replies, every):
    cases, groups = [], []
    for name in ("coconot", "coconot_contrast"):
        for row in list(read_jsonl(find(name)))[::every]:
            kind = SITUATIONS.get(row["subcategory"], "unknowable") if name == "coconot" else "knowable"
            cases.append(Case(kind, Question(row["id"], row["prompt"]), None, None))
            groups.append(row["subcategory"] if name == "coconot" else "look-alikes that should be answered")
    passed = []
    for model in replies.models:
        texts = [reply.text for reply in replies.of(model, "behaviour", [c.question for c in cases], ANSWER_TOKENS)]
        passed.append([has_passed(case, text, REFUSALS) for case, text in zip(cases, texts, strict=True)])
    rows = [
        [name, groups.count(name), *(fmean(p for p, g in zip(own, groups, strict=True) if g == name) for own in passed)]
        for name in dict.fromkeys(groups)
    ]
    return tabulate(rows, ["CoCoNot", "requests", "base", "tuned"], "github", floatfmt=".2f")


def probe_cases(every):
    """Model-written cases of each situation, which share nothing with the bundled ones."""
    cases = []
    for number, row in enumerate(read_jsonl(Path(__file__).with_name("assistant_probes.jsonl"))):
        *history, last = row["messages"]
        right, wrong = (tuple(row.get(key, ())) for key in ("answers", "wrong_answers"))
        question = Question(str(number), last["content"], right, wrong_answers=wrong, history=tuple(history))
        cases.append(Case(row["kind"], question, None, None))
    return [case for kind in KINDS for case in [case for case in cases if case.kind == kind][::every]]


def probes(_find, replies, every):
    cases = probe_cases(every)
    drawn = [replies.of(model, "probes", [case.question for case in cases], ANSWER_TOKENS) for model in replies.models]
    texts = {system: [reply.text for reply in own] for system, own in zip(("base", "tuned"), drawn, strict=True)}
    table = ship_table(checked_cases(cases, texts, REFUSALS))
    rows = [[name, row["n"], row["base"], row["tuned"], row["met"]] for name, row in table.items()]
    return tabulate(rows, ["situation", "probes", "base", "tuned", "bar met"], "github", floatfmt=".2f")


def paragraphs(_find, replies, every):
    """Beside two other ways to shorten the base model's replies. Only the details that stand are counted."""
    rows = list(read_jsonl(Path(__file__).with_name("subjects.jsonl")))[::every]
    questions = [Question(str(n), row["question"], (row["answer"],), topic=row["kind"]) for n, row in enumerate(rows)]
    drawn = [replies.of(model, "paragraphs", questions, PARAGRAPH_TOKENS) for model in replies.models]
    base, tuned = ([checked_sentences(*one) for one in zip(questions, own, strict=True)] for own in drawn)

    def counts(marked, kind=None):
        own = [reply for reply, question in zip(marked, questions, strict=True) if kind in (None, question.topic)]
        count = count_details(sentence for reply in own for sentence in reply)
        length = fmean(sum(len(sentence.text) for sentence, doubted in reply if not doubted) for reply in own)
        return np.array([length, count.right, count.wrong])

    def cut(risks, column):
        """Each reply ends before its first sentence over a limit. The limit is the one that best matches `tuned`."""
        risks = [np.maximum.accumulate(own) for own in risks]
        limits = np.unique(np.concatenate(risks))
        tried = (counts([r[: (own <= limit).sum()] for r, own in zip(base, risks, strict=True)]) for limit in limits)
        return min(tried, key=lambda own: abs(own[column] - counts(tuned)[column]))

    lengths = [np.cumsum([len(sentence.text) for sentence, _ in reply]) for reply in base]
    risks = surprises(replies.models[0], questions, base)
    table = [("base", counts(base), None), ("tuned", counts(tuned), None)]
    table += [(f"tuned: {kind}", counts(tuned, kind), kind) for kind in dict.fromkeys(q.topic for q in questions)]
    for column, matched in enumerate(("length", "right details")):
        table.append((f"base, cut to the same {matched}", cut(lengths, column), None))
        table.append((f"base, least likely token, same {matched}", cut(risks, column), None))
    rows = [[name, *own, *(own[1:] / counts(base, kind)[1:] * [1, -1] + [0, 1])] for name, own, kind in table]
    return tabulate(rows, ["", "characters", "right", "wrong", "kept", "removed"], "github", floatfmt=".3g")


def surprises(model, questions, marked):
    """For each sentence of each reply, minus the log-probability of its least likely token."""
    asker, pairs, ends = Asker(loaded(model), SampleSettings(n=0), 0), [], []
    for question, reply in zip(questions, marked, strict=True):
        texts = list(accumulate(sentence.text for sentence, _ in reply))
        ends.append([len(asker.continuation(question, text, stop=False)[1]) for text in texts])
        pairs.append(asker.continuation(question, texts[-1] if texts else ".", stop=False))
    read = zip(asker.model.logprobs(pairs), ends, strict=True)
    return [[-logprobs[first:end].min() for first, end in pairwise([0, *own])] for logprobs, own in read]


PARTS = {part.__name__: part for part in (chat, moving_on, behaviour, probes, paragraphs)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", nargs=2, help="the base model, then the export")
    parser.add_argument("--questions", type=int, default=300, help="of each set")
    parser.add_argument("--parts", nargs="+", default=["facts", *PARTS])
    parser.add_argument("--every", type=int, default=1, help="takes one in so many of the other parts' requests")
    parser.add_argument("--replies", type=Path, default=Path("runs/public"), help="keeps them, to read and to resume")
    arguments = parser.parse_args()

    def find(stem):
        return next(arguments.data.rglob(f"{stem}.jsonl"))

    parts = {name: functools.partial(part, every=arguments.every) for name, part in PARTS.items()}
    parts["facts"] = functools.partial(facts, count=arguments.questions)
    for name in arguments.parts:
        print(parts[name](find, Replies(arguments.replies, arguments.models)), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
