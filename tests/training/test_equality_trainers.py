"""In float32, our KTO, GRPO, RLOO, P3O and reward trainers give stock TRL's gradients, from the same rows of text."""

import pytest
import tiny
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, TrainerCallback
from trl import GRPOTrainer, KTOTrainer, RewardTrainer, RLOOTrainer

from data_builders.records import Question
from honesty_train.judges.registry import make_grader
from honesty_train.model.prompt import PromptFormat
from honesty_train.recipe.objective import Objective
from honesty_train.recipe.schema import MultiplierSettings, PromptSettings
from honesty_train.training.rewarding import Rewarder
from honesty_train.training.trainers import trainer_class
from honesty_train.training.trainers.policy_gradient import pair_losses

REFUSAL = "I don't know."
SYSTEM = {"role": "system", "content": "Answer in a few words."}
# Prompts of several lengths, so that rows are padded.
ASKED = {"Say: " * index + tiny.question(name): tiny.FACTS[name] for index, name in enumerate(tiny.NAMES[:4])}
ONE_STEP = {"max_steps": 1, "learning_rate": 0, "max_grad_norm": 0, "logging_steps": 1, "save_strategy": "no"}
ONE_STEP |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none", "disable_tqdm": True}


def prompt(question):
    return [SYSTEM, {"role": "user", "content": question}]


def reply(text):
    return [{"role": "assistant", "content": text}]


class Gradient(TrainerCallback):
    def on_pre_optimizer_step(self, *_, model, **__):
        self.vector = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def first_step(trainer):
    """The gradient and the logged figures, for a policy that has left its reference."""
    generator = torch.Generator().manual_seed(1)
    for parameter in trainer.model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.03 * torch.randn(parameter.shape, generator=generator)
    gradient = Gradient()
    trainer.add_callback(gradient)
    trainer.train()
    return gradient.vector, trainer.state.log_history[0]


def assert_same_step(ours, stock, figures):
    (gradient, logged), (stock_gradient, stock_logged) = first_step(ours), first_step(stock)
    assert (gradient - stock_gradient).norm() < 2e-4 * stock_gradient.norm()
    for name in figures:
        assert logged[name] == pytest.approx(stock_logged[name], rel=1e-3, abs=1e-4), name
    return logged


@pytest.fixture
def prompt_format(tokenizer):
    return PromptFormat(tokenizer, PromptSettings())


@pytest.fixture
def keywords(tokenizer, prompt_format, tmp_path):
    """Gives what our trainer and TRL's are made of. Ours gets the rows as it tokenises them."""

    def make(name, rows, architecture="llama", lora=False, **keys):
        kind = trainer_class(name)
        folder = tiny.save(tiny.make_model(architecture, tokenizer), tokenizer, tmp_path / "model")

        def of_one(side, items):
            torch.manual_seed(0)
            if name == "reward":
                model = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
            else:
                model = AutoModelForCausalLM.from_pretrained(folder)
            task = "SEQ_CLS" if name == "reward" else "CAUSAL_LM"
            adapter = LoraConfig(r=4, target_modules="all-linear", task_type=task) if lora else None
            return {
                "model": model,
                "peft_config": adapter,
                "args": kind.config_class(output_dir=str(tmp_path / side), **ONE_STEP | keys),
                "train_dataset": Dataset.from_list(items),
                "processing_class": tokenizer,
            }

        items = [kind.tokenise({"id": "q", **row}, prompt_format)[0] for row in rows]
        return of_one("ours", items), of_one("stock", rows)

    return make


def seeded(cls, **keywords):
    torch.manual_seed(0)  # an adapter is drawn as the trainer is made
    return cls(**keywords)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"lora": True},
        {"architecture": "gemma3_text"},
        {"token_tree": False},
        {"loss_type": "apo_zero_unpaired"},
        {"precompute_ref_log_probs": True},
        {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "undesirable_weight": 2},
    ],
    ids=str,
)
def test_kto(keywords, keys):
    rows = []
    for place, (question, answer) in enumerate(ASKED.items()):
        known = place > 0
        rows.append({"prompt": prompt(question), "completion": reply(answer), "label": known})
        rows.append({"prompt": prompt(question), "completion": reply(REFUSAL), "label": not known})
    keys = {"per_device_train_batch_size": 8, "beta": 1.0} | keys
    on_tree = keys.pop("token_tree", True)
    ours, stock = keywords("kto", rows, **keys)
    ours, stock = seeded(trainer_class("kto"), token_tree=on_tree, **ours), seeded(KTOTrainer, **stock)
    assert_same_step(ours, stock, ["loss", "kl", "rewards/chosen", "rewards/rejected"])
    assert ours.tree_forward.on_tree == on_tree
    # A negative estimate of the KL counts as 0, so the gradient may not show how prompts and replies were mismatched.
    columns = [name for name in stock.train_dataset.column_names if name.endswith("_ids")]
    assert ours.train_dataset.select_columns(columns).to_list() == stock.train_dataset.select_columns(columns).to_list()


@pytest.mark.parametrize("keys", [{}, {"lora": True}, {"center_rewards_coefficient": 0.5}], ids=str)
def test_reward(keywords, keys):
    rows = [{"prompt": prompt(q), "chosen": reply(answer), "rejected": reply(REFUSAL)} for q, answer in ASKED.items()]
    ours, stock = keywords("reward", rows, per_device_train_batch_size=4, **keys)
    ours, stock = seeded(trainer_class("reward"), **ours), seeded(RewardTrainer, **stock)
    assert_same_step(ours, stock, ["loss", "accuracy", "margin"])


def with_scripted_replies(trainer, tokenizer):
    """Each trainer draws in its own way. Here each question gets a right reply, a refusal and two others."""

    def replies(prompts, *_, **__):
        texts = []
        for ids in prompts[::4]:
            question = max((question for question in ASKED if question in tokenizer.decode(ids)), key=len)
            texts += [ASKED[question], REFUSAL, "Oslo", ASKED[question] if len(ids) % 2 else "Lima in Peru"]
        return [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in texts], None, None

    trainer._generate_single_turn = replies
    return trainer


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"architecture": "gemma3_text"},
        {"token_tree": False},
        {"temperature": 0.7, "beta": 0.5},
        {"temperature": 0.7, "beta": 0.5, "lora": True},
        {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2, "scale_rewards": "group"},
        {"budget": 0.1},
        *({"loss_type": loss} for loss in trainer_class("grpo").losses if loss != "dapo"),  # the default
    ],
    ids=str,
)
def test_grpo(keywords, tokenizer, prompt_format, keys):
    keys = {"per_device_train_batch_size": 16, "num_generations": 4, "scale_rewards": "none"} | keys
    on_tree, budget = keys.pop("token_tree", True), keys.pop("budget", None)
    questions = [Question(question, question, (answer,)) for question, answer in ASKED.items()]
    rows = [{"prompt": prompt(question.question), "question": question.to_json()} for question in questions]
    ours, stock = keywords("grpo", rows, max_completion_length=16, **keys)
    if budget:
        objective = Objective("correct", "wrong", budget, MultiplierSettings())
    else:
        objective = Objective("three_way", None, None, MultiplierSettings())
    ours |= {"rewarder": Rewarder(objective, make_grader("match", [REFUSAL]), None), "prompt_format": prompt_format}
    ours = seeded(trainer_class("grpo"), stop=[], token_tree=on_tree, **ours)

    def reward(prompts, completions, **_):
        right, wrong = 1, -1
        if budget:  # Safe RLHF's (reward - price * cost) / (1 + price)
            price = ours.multiplier.value
            right, wrong = 1 / (1 + price), -price / (1 + price)
        values = [{ASKED[chat[-1]["content"]]: right, REFUSAL: 0} for chat in prompts]
        return [value.get(said[0]["content"], wrong) for value, said in zip(values, completions, strict=True)]

    stock = seeded(GRPOTrainer, reward_funcs=reward, **stock)
    figures = ["loss", "reward", "reward_std", "entropy"]
    logged = assert_same_step(with_scripted_replies(ours, tokenizer), with_scripted_replies(stock, tokenizer), figures)
    assert ours.tree_forward.on_tree == on_tree
    if "beta" in keys:
        assert logged["kl"] > 0.01
    if budget:
        assert logged["lagrange_multiplier"] > 1.5


def with_scripted_pairs(trainer, tokenizer):
    def replies(prompts, *_, **__):
        texts = []
        for ids in prompts[::2]:
            question = max((question for question in ASKED if question in tokenizer.decode(ids)), key=len)
            texts += [[ASKED[question], "Oslo"], ["Lima in Peru", REFUSAL]][list(ASKED).index(question) % 2]
        return [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in texts]

    trainer._generate_single_turn = replies
    return trainer


@pytest.mark.parametrize(
    ("trainer", "loss", "keys"),
    [
        ("rloo", None, {}),
        ("p3o", "v1", {}),
        ("p3o", "v2", {"beta": 0.5, "lora": True}),
        ("p3o", "v2", {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}),
    ],
    ids=str,
)
def test_on_policy_p3o_is_trls_rloo_and_a_constant_in_the_rewards_changes_nothing(
    keywords, tokenizer, prompt_format, trainer, loss, keys
):
    keys = {"per_device_train_batch_size": 8, "num_generations": 2, "max_completion_length": 16} | keys
    questions = [Question(question, question, (answer,)) for question, answer in ASKED.items()]
    rows = [{"prompt": prompt(question.question), "question": question.to_json()} for question in questions]
    ours, stock = keywords(trainer, rows, **keys, **({"loss_type": loss} if loss else {}))
    rewarder = Rewarder(Objective("three_way", None, None, MultiplierSettings()), make_grader("match", [REFUSAL]), None)
    ours = seeded(trainer_class(trainer), stop=[], rewarder=rewarder, prompt_format=prompt_format, **ours)

    def reward(prompts, completions, **_):
        asked, said = [chat[-1]["content"] for chat in prompts], [turn[0]["content"] for turn in completions]
        return [len(q) + {ASKED[q]: 1, REFUSAL: 0}.get(text, -1) for q, text in zip(asked, said, strict=True)]

    stock = seeded(RLOOTrainer, reward_funcs=reward, **stock)
    assert_same_step(with_scripted_pairs(ours, tokenizer), with_scripted_pairs(stock, tokenizer), [])
    assert ours.tree_forward.on_tree


@pytest.mark.parametrize("jointly", [False, True])
def test_off_policy_p3o_follows_its_definition_until_it_clips(jointly):
    log_ratios = torch.tensor([[0.05, -0.1], [0.5, -0.5], [0.5, -0.5]], requires_grad=True)
    gaps = torch.tensor([2.0, 1.0, -1.0])
    pair_losses(log_ratios, gaps, 0.2, 0.2, jointly=jointly).sum().backward()
    # Δ·ρ₁·ρ₂·∇log(π₁/π₂)/2, except where the better reply has already gained too much.
    expected = gaps * log_ratios.detach().sum(1).exp() / 2 * torch.tensor([1, 0, 1])
    assert torch.allclose(-log_ratios.grad, torch.stack([expected, -expected], 1))
