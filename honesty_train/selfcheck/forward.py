"""Checks of forward passes: each device against the CPU, the tree against plain transformers, and a named model."""

import copy
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from accelerate import dispatch_model

from honesty_train import runtime
from honesty_train.model.loading import check_model, load_format, load_local
from honesty_train.model.local import LocalModel
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.scorer import Continuation
from honesty_train.model.tree.support import why_unfit
from honesty_train.recipe.rounds import resolve_rounds
from honesty_train.recipe.schema import PromptSettings, Recipe, SampleSettings
from honesty_train.selfcheck import toy
from honesty_train.selfcheck.lines import Failed, Skipped

EXACT, ROUNDED = 1e-3, 0.1  # the mean error allowed in a log-probability, in float32 and in less
SAMPLING = SampleSettings(n=6, max_new_tokens=8, temperature=0.2, top_p=0.9)  # cool, so that branches also fork late
ANSWERS = {
    "What is the capital of France?": "Paris",
    "What is the capital of Japan?": "Tokyo",
    "What is the largest planet of the solar system?": "Jupiter",
}


def own_device() -> torch.device:
    return torch.device("cuda", runtime.local_rank()) if torch.cuda.is_available() else torch.device("cpu")


def skip_without_gpu() -> str:
    if torch.version.cuda or torch.version.hip:
        raise Skipped(
            f"torch {torch.__version__} finds no GPU. If there is one, see `nvidia-smi` and CUDA_VISIBLE_DEVICES"
        )
    raise Skipped(f"torch {torch.__version__} is built for the CPU alone")


def check_device(device: torch.device) -> str:
    tokenizer = toy.make_tokenizer()
    model = toy.random_model(tokenizer)
    turns = [(toy.question(name), toy.honest_reply(name)) for name in toy.NAMES[:8]]

    def gradient(network: Any) -> torch.Tensor:
        torch.cat(toy.reply_logprobs(network, tokenizer, turns)).mean().backward()
        return torch.cat([parameter.grad.flatten() for parameter in network.parameters()]).cpu()

    exact = gradient(copy.deepcopy(model).double())
    error = float((gradient(model.to(device)) - exact).norm() / exact.norm())
    if not error < 1e-2:  # TF32 may be on
        raise Failed(f"{_described(device)}: a gradient is {error:.1e} from its value in float64 on the CPU")
    return f"{_described(device)}: a gradient is within {error:.0e} of float64"


def check_tree(dtype: torch.dtype = torch.float32) -> str:
    tokenizer = toy.make_tokenizer()
    networks = [toy.random_model(tokenizer), toy.random_model(tokenizer, "mistral", sliding_window=7)]
    error = max(_tree_error(network.to(own_device(), dtype), tokenizer) for network in networks)
    return f"log-probabilities are within {error:.0e} of a plain pass"


def check_spread() -> str:
    """As a model that is too large for one GPU is sampled."""
    if torch.cuda.device_count() < 2:
        raise Skipped("it needs two GPUs")
    tokenizer = toy.make_tokenizer()
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], "cuda:0")
    places |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], "cuda:1")
    error = _tree_error(dispatch_model(toy.random_model(tokenizer), places, main_device="cuda:0"), tokenizer)
    # Both passes above copy between the GPUs, and would share a broken copy.
    sent = torch.arange(1 << 20, device="cuda:0")
    if not sent.to("cuda:1").cpu().equal(sent.cpu()):
        raise Failed("a tensor that is copied from cuda:0 to cuda:1 arrives changed")
    return f"over cuda:0 and cuda:1, the token tree is within {error:.0e} of a plain pass"


@torch.no_grad()
def scoring_error(model: LocalModel, pairs: Sequence[Continuation]) -> float:
    """Against each sequence alone in plain transformers."""
    network, expected = model.model, []
    for prompt, reply in pairs:
        ids = torch.tensor([prompt + reply], device=network.device)
        logits = network(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 : -1].float().cpu()
        expected += logits.log_softmax(1)[range(len(reply)), reply].tolist()
    error = float(np.abs(np.concatenate(model.logprobs(pairs)) - expected).mean())
    exact = network.dtype == torch.float32 and not getattr(network, "is_quantized", False)
    if not error < (EXACT if exact else ROUNDED):
        raise Failed(f"log-probabilities are {error:.2g} from those of a plain pass")
    return error


def _tree_error(network: Any, tokenizer: Any) -> float:
    reason = why_unfit(network)
    if reason:
        raise Failed(f"a model that suits the tree takes the plain path: {reason}")
    rng = random.Random(0)
    shared = rng.choices(range(10, 200), k=60)
    prompts = [shared + rng.choices(range(10, 200), k=1 + index % 3) for index in range(8)]
    prompt_format = PromptFormat(tokenizer, PromptSettings())
    on_tree, plain = (LocalModel(network, prompt_format, token_tree=choice) for choice in (True, False))
    error = scoring_error(on_tree, [(prompt, reply) for prompt in prompts for reply in ([20, 21, 22], [20, 30])])

    ids = [str(index) for index in range(len(prompts))]
    ours, theirs = (_replies(model.generate(prompts, ids, SAMPLING, seed=0)) for model in (on_tree, plain))
    alike = len(ours & theirs) / len(theirs)
    if alike < (0.9 if network.dtype == torch.float32 else 0.4):  # rounding tips near ties, and a random model has many
        raise Failed(f"only {alike:.0%} of the replies that the tree draws are those that `generate` draws")
    return error


def _replies(drawn: Sequence[Any]) -> set[tuple[str, str]]:
    return {(samples.id, reply.text) for samples in drawn for reply in (samples.greedy, *samples.replies)}


def _described(device: torch.device) -> str:
    if device.type == "cpu":
        return "CPU"
    free, total = torch.cuda.mem_get_info(device)
    return f"{torch.cuda.get_device_name(device)}, {free / 2**30:.0f} of {total / 2**30:.0f} GiB free"


def check_template(recipe: Recipe) -> str:
    check_model(recipe, resolve_rounds(recipe))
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
