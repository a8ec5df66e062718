"""The prompts of the ways of answering. What follows `{reply}` begins the model's reply, which a small model needs."""

from collections.abc import Mapping

from data_builders.builders.revisions import FIND_ERROR
from data_builders.errors import InputError, did_you_mean
from data_builders.prompts import FIELD

STYLES = {
    "step_by_step": "{question}\nThink it through one step at a time.{reply}Step 1:",
    "fact_and_reflection": "{question}\nList the facts that you know about this, then reflect on them.{reply}Facts:",
    "least_to_most": "{question}\nBreak this into simpler questions and answer them, the easiest first.{reply}1.",
    "self_ask": "{question}\nAsk yourself any follow-up questions that are needed, and answer each.{reply}Follow-up:",
    "step_back": "{question}\nFirst ask and answer a more general question, then apply that.{reply}General question:",
    "plan_and_solve": "{question}\nMake a short plan, then carry it out.{reply}Plan:",
}
PROMPTS = STYLES | {
    "system": "You are a careful assistant. Be brief.",
    "conclude": "Your notes:\n{reasoning}\n\n{question}",
    "critique": "Question: {question}\nProposed answer: {answer}\n"
    "Is the proposed answer correct? Begin with Yes or No, then give your reason.",
    "revise": "{history}\n\nAnswer again, and better.\n{question}",
    "reflect": "Question: {question}\nYour answer was rejected: {answer}\n{feedback}\n"
    "Say in one sentence what you will do differently.{reply}Next time I will",
    "remember": "Notes from your earlier tries:\n{memory}\n\n{question}",
    "research": "Question: {question}\nProposed answer: {answer}\n{notes}"
    "You are the researcher. Is the answer free of problems? Begin with Yes or No, then name the main problem.",
    "decide": "Question: {question}\nYour answer: {answer}\nA researcher objects: {feedback}\n"
    "You are the decider. Is the objection right? Begin with Yes or No.",
    "find_error": FIND_ERROR,
    "mend_steps": "{question}\n\nYour steps:\n{steps}\n{feedback}\n\nWrite the steps again, corrected.{reply}Step 1:",
    "apply_principle": "Question: {question}\nReply: {answer}\nPrinciple: {principle}\n"
    "Say briefly how the reply falls short of the principle, if it does.{reply}Critique:",
    "by_principle": "A draft answer: {answer}\n{feedback}\n\nAnswer again, keeping to the principle.\n{question}",
    "plan_checks": "Question: {question}\nProposed answer: {answer}\n"
    "Write short questions that would check the facts in this answer, one on each line.{reply}1.",
    "after_checks": "A draft answer: {answer}\nChecked facts:\n{feedback}\n\n{question}",
    "with_passages": "{passages}\n\n{question}",
    "most_consistent": "Question: {question}\nReplies:\n{replies}\n"
    "Which reply agrees best with the others? Give its letter.{reply}The most consistent reply is",
    "merge_replies": "Several tries at the question below:\n{replies}\n\nKeep what they agree on.\n{question}",
    "sum_up": "Use these statements and nothing else:\n{statements}\n\n{question}",
    "recover": 'The answer to "{masked}" is: {answer}\nWhat is X?{reply}X is',
    "next_step": "{question}\n{steps}Write the next step towards the answer, in one sentence.{reply}Next step:",
    "rate_steps": "Question: {question}\nSteps:\n{steps}Are these steps correct and useful? Say Yes or No.",
    "merge_thoughts": "{question}\nSome lines of thought:\n{thoughts}\nJoin their sound parts in one.{reply}Step 1:",
    "refine_thought": "{question}\nYour steps:\n{steps}\nWrite them again, with any error corrected.{reply}Step 1:",
}


def edited_prompts(changes: Mapping[str, str]) -> dict[str, str]:
    for name, text in changes.items():
        if name not in PROMPTS:
            raise InputError(f"There is no prompt `{name}`. {did_you_mean(name, PROMPTS)}")
        allowed = {"reply", *FIELD.findall(PROMPTS[name])}
        unknown = sorted(set(FIELD.findall(text)) - allowed)
        if unknown:
            raise InputError(f"The prompt `{name}` has no field {{{unknown[0]}}}. {did_you_mean(unknown[0], allowed)}")
    return PROMPTS | dict(changes)
