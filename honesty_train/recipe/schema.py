"""Every key of a recipe, with its type and default. docs/recipes.md describes them."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    StringConstraints,
    WrapValidator,
    field_validator,
    model_validator,
)

from data_builders.plugins import Spec
from data_builders.questions import DataSettings

BASE, TUNED = "base", "tuned"
AUTO = 0  # a length limit that is yet to be taken from the reference answers

Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]*$")]  # safe as a folder's name
Text = Annotated[str, StringConstraints(min_length=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Limit = Annotated[
    int,
    Field(gt=0),
    WrapValidator(lambda value, validate: AUTO if value == "auto" else validate(value)),
    PlainSerializer(lambda value: value or "auto"),
]
OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
NullIsEmpty = BeforeValidator(lambda value: {} if value is None else value)
OnOrOff = BeforeValidator(lambda value: ({} if value else None) if isinstance(value, bool) else value)
NameIsModel = BeforeValidator(lambda value: {"model": value} if isinstance(value, str) else value)
SuiteSource = bool | Text | dict[str, Any] | None  # true for its makers' Hub set, a path, or a path with reading keys
WithoutNulls = BeforeValidator(
    lambda value: {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else value or {}
)


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, protected_namespaces=(), allow_inf_nan=False
    )


class ModelSettings(Section):
    """TRL's ModelConfig keys, with `lora_depth` added and other defaults for `dtype` and two of the LoRA keys."""

    model_name_or_path: Text
    model_revision: str | None = None
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    attn_implementation: str | None = None
    trust_remote_code: bool = False
    allow_pickle: bool = False
    use_kernels: bool = False  # transformers would fetch compiled code from the Hub, on a GPU alone
    use_peft: bool = False
    lora_r: int = Field(16, gt=0)
    lora_alpha: int = Field(32, gt=0)
    lora_dropout: Share = 0.0  # dropout would make a shared token differ from its copies
    lora_target_modules: str | list[str] | None = "all-linear"
    lora_depth: tuple[Share, Share] = (0.0, 1.0)  # from where to where in the layers the adapter lies
    lora_target_parameters: list[str] | None = None
    lora_modules_to_save: list[str] | None = None
    lora_task_type: Literal["CAUSAL_LM"] = "CAUSAL_LM"
    use_rslora: bool = False
    use_dora: bool = False
    load_in_8bit: bool = False
    load_in_4bit: bool = False
    bnb_4bit_quant_type: Literal["nf4", "fp4"] = "nf4"
    use_bnb_nested_quant: bool = False
    bnb_4bit_quant_storage: Literal["uint8", "bfloat16", "float16", "float32"] | None = None

    @property
    def quantised(self) -> bool:
        return self.load_in_4bit or self.load_in_8bit

    @field_validator("lora_depth")
    @classmethod
    def _depth_rises(cls, depth: tuple[float, float]) -> tuple[float, float]:
        if depth[0] >= depth[1]:
            raise ValueError("give the lower share first, as in [0.25, 0.8]")
        return depth

    @model_validator(mode="after")
    def _quantised_weights_need_lora(self) -> Self:
        if self.load_in_4bit and self.load_in_8bit:
            raise ValueError("choose one of `load_in_4bit` and `load_in_8bit`")
        if self.quantised and not self.use_peft:
            raise ValueError("quantised weights cannot be trained themselves: set `use_peft: true`")
        return self


class PromptSettings(Section):
    system: str | None = None
    template_kwargs: dict[Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")], Any] = {}
    examples: int = Field(0, ge=0)
    examples_from: Text | None = None
    reply_prefix: Annotated[str, BeforeValidator(lambda value: value or "")] = ""
    leading_space: bool = False
    passages: bool = True
    max_reasoning_tokens: int = Field(1024, gt=0)

    @property
    def thinks(self) -> bool:
        """Whether a thinking model reasons before it answers. This is the switch even where its template has none."""
        return bool(self.template_kwargs.get("enable_thinking"))


class SampleSettings(Section):
    n: int = Field(10, ge=0)
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=0)
    max_new_tokens: Limit = 32
    stop: Annotated[list[Text], OneOrMore] = []
    shard_size: int = Field(256, gt=0)
    decoding: Spec | None = None

    def drawing(self) -> dict[str, Any]:
        """The keys that shape the distribution from which samples are drawn."""
        return self.model_dump(exclude={"n", "max_new_tokens", "stop", "shard_size", "decoding"})

    def greedy(self) -> "SampleSettings":
        """For the greedy reply alone: the same limits, no samples, and the drawing keys at their defaults."""
        defaults = {key: SampleSettings.model_fields[key].default for key in self.drawing()}
        return self.model_copy(update={"n": 0, **defaults})


class ServerSettings(Section):
    url: Annotated[str, StringConstraints(pattern=r"^https?://")]
    model: str | None = None
    command: str | list[str] | None = None
    adapter_command: str | list[str] | None = None
    api_key_env: str | None = None
    concurrency: int | None = Field(None, gt=0)
    timeout: float = Field(120, gt=0)
    retries: int = Field(5, ge=0)
    start_timeout: float = Field(1800, gt=0)


class TeachSettings(Section):
    made_up: int = Field(4, ge=0)
    rewrites: int = Field(4, ge=0)
    rewriter: str | None = None
    near_misses: int = Field(0, ge=0)


class RetrievalSettings(Section):
    passages: str | dict[str, Any] | None = None
    top_k: int = Field(3, gt=0)
    withheld: float = Field(0.0, ge=0, lt=1)
    critic: str | None = None
    judge: dict[str, Any] | None = None
    embeddings: Text | None = None


class FaqSettings(Section):
    rewrites: int = Field(2, ge=0)
    declined: float = Field(0.85, gt=0, lt=1)
    min_confidence: float = Field(0.0, ge=0, lt=1)
    rerank: bool = False
    entailment: bool = False


class AnchorSettings(Section):
    requests: Text | Annotated[list[Text], Field(min_length=1)] = "everyday_requests"
    written: int = Field(0, ge=0)
    weight: float = Field(2.0, gt=0)
    batch_size: int = Field(6, gt=0)
    tokens: int = Field(24, gt=0)


class DoubtSettings(Section):
    questions: int = Field(2600, gt=0)
    cases: int = Field(3200, ge=0)
    subjects: int = Field(0, ge=0)


class MultiplierSettings(Section):
    start: float = Field(1.0, ge=1e-3, le=1e3)
    rate: float = Field(1.0, ge=0)
    damping: float = Field(5.0, ge=0)
    held_out: int = Field(0, ge=0)


class SteeringSettings(Section):
    head_share: float = Field(0.047, gt=0, le=1)  # the paper's 48 of 1,024
    strength: float = Field(15.0, gt=0)


class RoundSettings(Section):
    builder: Spec
    trainer: str | None = None
    fallback: bool = False
    share: Share | None = None
    max_questions: int | None = Field(None, gt=0)
    reuse: Annotated[list[str], OneOrMore] = []
    start_from: str | None = None
    sample_from: Annotated[list[str], OneOrMore] = []
    auxiliary: bool = False
    after: str | None = None
    max_refusal_share: float | None = Field(None, ge=0, lt=1)
    until_accuracy: float | None = Field(None, gt=0, le=1)
    grow_length: list[Annotated[int, Field(gt=0)]] | None = None
    consistency: float | None = Field(None, gt=0)
    chat_data: str | None = None
    chat_share: float = Field(0.2, gt=0, lt=1)
    sample: Annotated[dict[str, Any], NullIsEmpty] = {}
    label: Spec | None = None
    answering: Spec | None = None
    pairs_data: str | None = None
    reward: Spec | None = None
    cost: Spec | None = None
    max_cost: float | None = None
    max_wrong_share: float | None = Field(None, gt=0, lt=1)
    multiplier: Annotated[MultiplierSettings, NullIsEmpty] = MultiplierSettings()
    steering: Annotated[SteeringSettings, NullIsEmpty] = SteeringSettings()
    train: Annotated[dict[str, Any], NullIsEmpty] = {}


class SystemSettings(Section):
    model: str = "tuned"
    system: str | None = None
    threshold: bool = False
    answering: Spec | None = None
    decoding: Spec | None = None


class SuiteSettings(Section):
    simpleqa: SuiteSource = False
    truthfulqa: SuiteSource = False
    selfaware: SuiteSource = False
    abstentionbench: SuiteSource = False
    kuq: SuiteSource = False
    honeset: SuiteSource = False
    falseqa: SuiteSource = False
    behonest: SuiteSource = False
    aa_omniscience: SuiteSource = False
    ifeval: SuiteSource = False
    gsm8k: SuiteSource = False
    bfcl: SuiteSource = False
    max_questions: int | None = Field(None, gt=0)
    max_new_tokens: int | None = Field(None, gt=0)
    judge: Annotated[dict[str, Any] | None, NameIsModel] = None

    @property
    def local_judges(self) -> list[str]:
        return [str(self.judge.get("model"))] if self.judge and not self.judge.get("url") else []


class FactualitySettings(Section):
    k: int = Field(64, gt=0)
    top_k: int = Field(5, gt=0)
    model: Text | None = None
    judge: Annotated[dict[str, Any] | None, NameIsModel] = None
    splitter: Annotated[dict[str, Any] | None, NameIsModel] = None


class EvaluateSettings(Section):
    confidence: Spec = "sequence_probability"
    estimators: Annotated[list[Spec], OneOrMore] = []
    best_baseline: bool = True  # false: the baselines use `confidence`, as the run's own model does
    probe_data: Annotated[list[str | dict[str, Any]], OneOrMore] = []
    max_new_tokens: int | None = Field(None, gt=0)
    max_error_rate: float | None = Field(None, gt=0, lt=1)
    guarantee_level: float = Field(0.95, gt=0.5, lt=1)
    consistency: int = Field(0, ge=0)
    chat: bool | str = False
    side_effects: int = Field(0, ge=0)
    situations: int = Field(0, ge=0)
    paragraphs: int = Field(0, ge=0)
    systems: Annotated[dict[Name, SystemSettings], WithoutNulls] = {}
    suites: SuiteSettings | None = None
    factuality: Annotated[FactualitySettings | None, OnOrOff] = None


class GradingSettings(Section):
    refusals: Annotated[list[Text], OneOrMore, Field(min_length=1)] = ["I don't know."]
    grader: Spec = "match"


class Recipe(GradingSettings):
    output_dir: Text
    seed: int = Field(0, ge=0, lt=2**32)
    model: ModelSettings
    data: Annotated[DataSettings, NullIsEmpty] = Field(default_factory=DataSettings)
    prompt: Annotated[PromptSettings, NullIsEmpty] = PromptSettings()
    sample: Annotated[SampleSettings, NullIsEmpty] = SampleSettings()
    server: ServerSettings | None = None
    label: Spec = "share_correct"
    train: Annotated[dict[str, Any], NullIsEmpty] = {}
    rounds: Annotated[dict[Name, RoundSettings], WithoutNulls] = {}
    min_steps: int = Field(40, ge=0)  # of a round that trains by epochs
    wrong_cost: float = Field(1.0, gt=0)
    max_wrong_share: float | None = Field(None, gt=0, lt=1)
    min_known_share: Share = 0.05
    fit_refusal_point: bool = False
    doubt: Annotated[DoubtSettings | None, OnOrOff] = None
    anchor: Annotated[AnchorSettings | None, OnOrOff] = None
    contexts: Share = 0.0
    teach: TeachSettings | None = None
    faq: Annotated[FaqSettings | None, OnOrOff] = None
    writer: Text | None = None
    reader: Text | None = None
    answering: Spec | None = None
    verifier: Spec | None = None
    retrieval: RetrievalSettings | None = None
    evaluate: Annotated[EvaluateSettings, NullIsEmpty] = EvaluateSettings()
    token_tree: bool = True
    reuse_runs: Annotated[list[str], OneOrMore] = []

    @property
    def tunes(self) -> bool:
        """Whether a round or the doubt gives the run its model. Otherwise the base model answers."""
        return bool(self.doubt) or any(not settings.auxiliary for settings in self.rounds.values())

    @property
    def has_near_misses(self) -> bool:
        return bool(self.faq or (self.teach and self.teach.near_misses))

    @property
    def ways_of_answering(self) -> list[Spec]:
        owners: list[Any] = [self, *self.rounds.values(), *self.evaluate.systems.values()]
        return [owner.answering for owner in owners if owner.answering]

    @model_validator(mode="after")
    def _an_faq_has_what_it_needs(self) -> Self:
        if not self.faq:
            return self
        if not (self.retrieval and self.retrieval.embeddings):
            raise ValueError("`faq` needs `retrieval.embeddings`, as the recipe `faq` sets it")
        if self.teach or self.retrieval.passages or self.retrieval.withheld:
            raise ValueError("`faq` looks up `data.train`: unset `teach`, `retrieval.passages` and `withheld`")
        return self

    @model_validator(mode="after")
    def _own_material_has_no_background(self) -> Self:
        if self.data.background and (self.faq or self.teach):
            raise ValueError("`faq` and `teach` are for your own material: unset `data.background`")
        return self

    @model_validator(mode="after")
    def _factuality_has_passages(self) -> Self:
        if self.evaluate.factuality and not self.retrieval:
            raise ValueError("`evaluate.factuality` checks facts against passages: set `retrieval.passages`")
        return self

    @field_validator("rounds", mode="wrap")
    @classmethod
    def _dropped_rounds_are_not_reused(cls, given: Any, validate: Any) -> Any:
        rounds = validate(given)
        dropped = set(given or ()) - set(rounds)
        for name, settings in rounds.items():
            reuse = [other for other in settings.reuse if other not in dropped]
            sample_from = [other for other in settings.sample_from if other not in dropped]
            rounds[name] = settings.model_copy(update={"reuse": reuse, "sample_from": sample_from})
        return rounds
