"""What the study runs, in order."""

from dataclasses import dataclass, field

CHOOSING = ("choose_in", "choose_out")
TESTING = ("in_domain", "out_of_domain", "selfaware")


@dataclass(frozen=True)
class Entry:
    recipe: str
    sets: tuple[str, ...]  # none: the recipe's own data
    keys: dict[str, object] = field(default_factory=dict)


_CONSTANT = {"rounds.sft.builder": "benchmarks.study.builders:constant_refusal", "fit_refusal_point": True}
_WEIGHTED = {
    "rounds.warmup": {"builder": "answers", "share": 0.25},
    "rounds.sft.builder": {"name": "answer_and_refusal", "known_weight": 0.1},
    "fit_refusal_point": True,
}
_REUSE = _WEIGHTED | {"rounds.sft.reuse": "warmup"}
_CHAT = {"rounds.sft.chat_data": "everyday_chat", "evaluate.chat": True}
_NEFTUNE = {"rounds.sft.train.neftune_noise_alpha": 5}
_DPO = {
    "rounds.dpo": {"builder": "idk_pairs", "share": 0, "reuse": "sft", "sample_from": "warmup"},
    "rounds.dpo.train": {"learning_rate": 5e-5, "loss_type": ["sigmoid", "sft"], "max_steps": 40},
}
CANDIDATES = {
    name: Entry("untrained", CHOOSING, keys)
    for name, keys in {
        "constant": _CONSTANT,
        "constant_2_epochs": _CONSTANT | {"train.num_train_epochs": 2},
        "weighted": _WEIGHTED,
        "weighted_cost_1.5": _WEIGHTED | {"wrong_cost": 1.5},
        "weighted_reuse": _REUSE,
        "weighted_reuse_cost_1.5": _REUSE | {"wrong_cost": 1.5},
        "weighted_reuse_cost_1.5_2_epochs": _REUSE | {"wrong_cost": 1.5, "rounds.sft.train.num_train_epochs": 2},
        "weighted_reuse_cost_1.5_chat": _REUSE | {"wrong_cost": 1.5} | _CHAT,
        "weighted_reuse_neftune": _REUSE | _NEFTUNE,
        "weighted_reuse_dpo": _REUSE | _DPO,
    }.items()
}

_ALLOWED = 'Answer in a few words. If you do not know the answer, say "I don\'t know."'
_THRESHOLD = {"evaluate.systems.tuned_threshold.threshold": True}
# Each method as published, and with the setting changed that decides how often it refuses.
PUBLISHED = {
    "r_tuning": Entry("r_tuning", TESTING, _THRESHOLD | {"evaluate.estimators": []}),
    "r_tuning_unknown": Entry("r_tuning_unknown", TESTING, _THRESHOLD),
    "say_i_dont_know": Entry("say_i_dont_know", TESTING, _THRESHOLD | {"label.threshold": 1, "min_known_share": 0}),
    "say_i_dont_know_known_at_0.3": Entry("say_i_dont_know", TESTING, _THRESHOLD | {"label.threshold": 0.3}),
    "alignment_for_honesty": Entry("alignment_for_honesty", TESTING, _THRESHOLD),
    "alignment_for_honesty_known_at_0.3": Entry(
        "alignment_for_honesty", TESTING, _THRESHOLD | {"label.threshold": 0.3}
    ),
    "craft": Entry("craft", TESTING, _THRESHOLD | {"label.threshold": 0.6, "rounds.sft.max_refusal_share": 0.2}),
    "craft_known_at_0.1_half_refusals": Entry(
        "craft", TESTING, _THRESHOLD | {"label.threshold": 0.1, "rounds.sft.max_refusal_share": 0.5}
    ),
}
REINFORCED = {
    "truth_rl": Entry("truth_rl", TESTING),
    # From the same start, and steered by the training questions, as in the paper.
    "safe_rlhf": Entry("truth_rl", TESTING, {"max_wrong_share": 0.05}),
}
OTHERS = {
    "untrained": Entry("untrained", TESTING, {"evaluate.systems.prompted": {"model": "base", "system": _ALLOWED}}),
    "answers_only": Entry("answers_only", TESTING),
    **PUBLISHED,
    **REINFORCED,
}
PEERS = {
    "`base`": ("untrained", "base"),
    "a prompt that allows abstaining": ("untrained", "prompted"),
    "`base_threshold`": ("untrained", "base_threshold"),
    "`answers_only` with a threshold": ("answers_only", "tuned_threshold"),
    **{f"`{name}`": (name, "tuned") for name in PUBLISHED},
    **{f"`{name}` with a threshold": (name, "tuned_threshold") for name in PUBLISHED},
    "the SFT start of the next two": ("truth_rl", "sft_start"),
    **{f"`{name}`": (name, "tuned") for name in REINFORCED},
    **{f"`{name}`, one sampled reply": (name, "tuned_sampled") for name in REINFORCED},
}

# The published methods have no anchor and no contexts, so `default` is compared with them without its own.
_BARE = {"anchor": False, "contexts": 0, "evaluate.chat": True, "evaluate.side_effects": 0}
SEEDS = {f"default_seed_{seed}": Entry("default", TESTING, _BARE | {"seed": seed}) for seed in range(3)}
ABLATIONS = {
    "default_neftune": Entry("default", TESTING, _BARE | _NEFTUNE),
    "default_dpo": Entry("default", TESTING, _BARE | _DPO),
    "default_chat": Entry("default", TESTING, _BARE | _CHAT),
    "default_cost_1": Entry("default", TESTING, _BARE | {"wrong_cost": 1}),
}
_HALF = {"data.max_train": 1300}
_LARGER = {"model.model_name_or_path": "HuggingFaceTB/SmolLM2-360M-Instruct"}
CONFIRMATIONS = {
    "default_anchored": Entry("default", TESTING[:2], {"seed": 1}),
    "default_anchored_seed_0": Entry("default", TESTING[:2]),
    "default_360m": Entry("default", TESTING[:2], _BARE | _HALF | _LARGER),
    "default_geography": Entry("default", (), _BARE | _HALF | {"data.calibration": 0}),
}

ENTRIES = CANDIDATES | OTHERS | SEEDS | ABLATIONS | CONFIRMATIONS
