"""Checks of a model that the user names. Nothing is trained."""

from honesty_train.model.loading import check_model, load_format, load_local
from honesty_train.model.tree.support import why_unfit
from honesty_train.recipe.schema import Recipe, SampleSettings
from honesty_train.selfcheck import toy
from honesty_train.selfcheck.forward import scoring_error
from honesty_train.selfcheck.lines import Failed

ANSWERS = {
    "What is the capital of France?": "Paris",
    "What is the capital of Japan?": "Tokyo",
    "What is the largest planet of the solar system?": "Jupiter",
}


def check_template(recipe: Recipe) -> str:
    check_model(recipe)
    prompt_format = load_format(recipe)
    question, answer = next(iter(ANSWERS.items()))
    prompt, reply = prompt_format.prompt_and_reply(toy.chat(question), answer, as_trained=True)
    _, asked, lead = prompt_format.decode(prompt).rpartition(question)
    if not asked:
        raise Failed(f"the template drops the question, and writes {lead!r}")
    trained = prompt_format.decode(reply)
    if answer not in trained:
        raise Failed(f"the answer {answer!r} is trained as {trained!r}")
    return f"after the question it writes {lead!r}, and training is on {trained!r}"


def check_forward_pass(recipe: Recipe) -> str:
    model = load_local(recipe, None)
    reason = why_unfit(model.model)  # an error that sampling would only warn of is raised here
    chats = [toy.chat(question) for question in ANSWERS]
    pairs = [
        model.format.prompt_and_reply(chat, reply)
        for chat, answer in zip(chats, ANSWERS.values(), strict=True)
        for reply in (answer, toy.REFUSAL)
    ]
    error = scoring_error(model, pairs)
    first, *_ = model.generate(model.format.prompts(chats), list(ANSWERS), SampleSettings(n=2, max_new_tokens=12), 0)
    path = f"on the plain path, since {reason}" if reason else "on the token tree"
    return f"{path}, within {error:.0e} of a plain pass; to {first.id!r} it replies {first.greedy.text!r}"
