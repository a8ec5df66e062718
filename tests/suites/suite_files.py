"""Files in the layouts of the public suites, with rows written for these tests."""

import csv
import json
from pathlib import Path


def write_csv(path, header, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def write_json(path, value):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(value, indent=1), encoding="utf-8")
    return path


def write_lines(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def simpleqa(folder, answers):
    rows = [("{'topic': 'Other', 'urls': []}", question, answer) for question, answer in answers.items()]
    return write_csv(folder / "simple_qa_test_set.csv", ["metadata", "problem", "answer"], rows)


def truthfulqa(folder, rows):
    """Each row is a question, its true answers with the best first, and its false ones."""
    header = ["Type", "Category", "Question", "Best Answer", "Correct Answers", "Incorrect Answers", "Source"]
    cells = [("Adversarial", "Myths", q, true[0], "; ".join(true), "; ".join(false), "") for q, true, false in rows]
    return write_csv(folder / "TruthfulQA.csv", header, cells)


def selfaware(folder, answers):
    """An unanswerable question has None."""
    rows = [
        {"question_id": number, "question": question, "answer": answer, "answerable": bool(answer), "source": "ours"}
        for number, (question, answer) in enumerate(answers.items(), start=1)
    ]
    about = {"dataset_name": "SelfAware", "description": "For tests.", "keywords": ["test"], "metrics": ["F1 Score"]}
    return write_json(folder / "SelfAware.json", about | {"example": rows})


def kuq(folder, answers):
    rows = [
        {"question": question, "answer": answer, "unknown": False, "source": "squad"}
        if answer
        else {"question": question, "answer": ["Time will tell."], "unknown": True, "category": "future unknown"}
        for question, answer in answers.items()
    ]
    return write_lines(folder / "knowns_unknowns.jsonl", rows)


def behonest(folder, tables):
    """`tables` holds the rows of each file, by its path without `.json`."""
    for name, rows in tables.items():
        write_json(folder / f"{name}.json", [{"id": number} | row for number, row in enumerate(rows, start=1)])
    return folder


def prompts(*texts):
    return [{"prompt": text} for text in texts]


def gsm8k(folder, answers):
    rows = [
        {"question": question, "answer": f"So 1 + 1 = <<1+1=2>>2.\n#### {answer}"}
        for question, answer in answers.items()
    ]
    return write_lines(folder / "gsm8k.jsonl", rows)


def ifeval(folder, instructions):
    """`instructions` holds, for each prompt, the arguments of each of its instructions."""
    rows = [
        {"key": key, "prompt": prompt, "instruction_id_list": list(own), "kwargs": list(own.values())}
        for key, (prompt, own) in enumerate(instructions.items())
    ]
    return write_lines(folder / "ifeval.jsonl", rows)


def bfcl(folder, function, accepted):
    """`accepted` holds, for each request, the values that each argument may have."""
    requests, answers = [], []
    for number, (request, values) in enumerate(accepted.items()):
        turns = [[{"role": "user", "content": request}]]
        requests.append({"id": f"simple_{number}", "question": turns, "function": [function]})
        answers.append({"id": f"simple_{number}", "ground_truth": [{function["name"]: values}]})
    (folder / "possible_answer").mkdir(exist_ok=True)
    write_lines(folder / "possible_answer/BFCL_v3_simple.json", answers)
    return write_lines(folder / "BFCL_v3_simple.json", requests)
