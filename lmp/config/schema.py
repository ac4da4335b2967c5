"""Every setting, with its range. A setting left at None or "auto" is chosen when a run starts."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

_MULTIPLES = {"k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}


Value = TypeVar("Value")


def chosen(value: Value | None) -> Value:
    """A setting that always has a value once the run has started."""
    assert value is not None
    return value


def _count(value: Any) -> Any:
    """Accept 2B, 1.5M or 1e6 where a whole number is wanted."""
    try:
        if isinstance(value, str):
            multiple = _MULTIPLES.get(value[-1:].lower())
            return round(float(value[:-1]) * multiple) if multiple else _count(float(value))
        return int(value) if isinstance(value, float) and value.is_integer() else value
    except (ValueError, OverflowError):
        return value


def _number(value: Any) -> Any:
    """Accept a number in quotes."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _spelled(value: Any) -> Any:
    """Accept labels that are numbers."""
    listed = isinstance(value, list)
    return [str(item) if type(item) is int else item for item in value] if listed else value


Positive = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(_count)]
Count = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_count)]
Rate = Annotated[float, Field(gt=0), BeforeValidator(_number)]
Amount = Annotated[float, Field(ge=0), BeforeValidator(_number)]
Share = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_number)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_number)]
Sources = Annotated[list[str], BeforeValidator(_listed)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)

    @field_validator("kind", "document", "device", "precision", mode="before", check_fields=False)
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value


class DataSettings(Section):
    train: Sources = []
    valid: Sources = []
    weights: list[Rate] = []
    field: str | None = None
    pair_field: str | None = None
    label_field: str | None = None
    encoding: str | None = None
    document: Literal["file", "paragraph", "line"] = "file"
    max_documents: Positive | None = None
    max_bytes: Positive | None = None

    @model_validator(mode="after")
    def _one_weight_each(self) -> Self:
        if self.weights and len(self.weights) != len(self.train):
            raise ValueError(
                f"data.weights has {len(self.weights)} values for {len(self.train)} training "
                "sources. Give one each, and quote a glob to make it one source"
            )
        return self


class TokenizerSettings(Section):
    kind: Literal["bpe", "unigram", "char", "whitespace", "imported"] = "bpe"
    vocab_size: Annotated[int, Field(ge=1, le=2**24), BeforeValidator(_count)] | None = None
    min_count: Positive = 1
    lowercase: bool = False
    nfkc: bool = False
    line_ends: bool = False
    separate: bool = False
    source: str | None = None

    @model_validator(mode="after")
    def _line_ends_are_words(self) -> Self:
        if self.line_ends and self.kind != "whitespace":
            raise ValueError(
                "tokenizer.line_ends is for the whitespace tokenizer. The others always keep them"
            )
        return self


class TaskSettings(Section):
    """`kinds.py` says which task takes which of these, and gives their defaults."""

    kind: Literal["causal", "bert", "electra", "translate", "classify", "tag", "span"] = "causal"
    mask_ratio: Annotated[float, Field(gt=0, lt=1), BeforeValidator(_number)] | None = None
    whole_words: bool | None = None
    max_predictions: Positive | None = None
    short_ratio: Fraction | None = None
    pairs: Literal["next", "order", "none"] | None = None
    generator_weight: Amount | None = None
    discriminator_weight: Amount | None = None
    temperature: Rate | None = None
    labels: Annotated[list[str], Field(min_length=2), BeforeValidator(_spelled)] | None = None
    paired: bool | None = None
    scheme: Literal["bio", "iob1", "bioes"] | None = None
    doc_stride: Positive | None = None
    max_question: Positive | None = None
    max_answer: Positive | None = None
    unanswerable: bool | None = None
    label_smoothing: Share | None = None
    min_length: Positive | None = None
    split_length: Positive | None = None
    bleu_tokenizer: Literal["13a", "intl", "zh", "char", "none"] | None = None
    bleu_lowercase: bool | None = None
    beam: Annotated[int, Field(ge=1, le=4096)] | None = None
    length_penalty: Annotated[float, Field(ge=0, le=10), BeforeValidator(_number)] | None = None
    coverage_penalty: Annotated[float, Field(ge=0, le=10), BeforeValidator(_number)] | None = None
    batching: Literal["tokens", "buckets", "shards", "random"] | None = None
    buckets: Annotated[int, Field(ge=1, le=1000)] | None = None
    bucket_widths: Literal["constant", "linear", "exponential"] | None = None

    @model_validator(mode="after")
    def _labels_differ(self) -> Self:
        if self.labels and len(set(self.labels)) < len(self.labels):
            raise ValueError("task.labels names a label twice")
        return self

    @model_validator(mode="after")
    def _some_loss_counts(self) -> Self:
        if self.generator_weight == self.discriminator_weight == 0:
            raise ValueError(
                "task.generator_weight and task.discriminator_weight are both 0, so nothing "
                "would be learned"
            )
        return self


class ModelSettings(Section):
    """`kinds.py` says which architecture takes which of these."""

    kind: Literal[
        "transformer", "elman", "gru", "lstm", "lstm-1997", "lstm-2000", "lstm-2002", "gnmt"
    ] = "transformer"
    family: Literal["bert", "electra"] | None = None
    # A model is built in outline to learn its size, which must not take for ever.
    layers: Annotated[int, Field(ge=1, le=1000), BeforeValidator(_count)] | None = None
    width: Positive | None = None
    heads: Positive | None = None
    kv_heads: Positive | None = None
    head_width: Positive | None = None
    ffn_width: Positive | None = None
    context: Positive | None = None
    dropout: Share | None = None
    tied: bool | None = None
    qk_norm: bool | None = None
    rope_base: Rate | None = None
    norm_eps: Rate | None = None
    norm_first: bool | None = None
    embedding_width: Positive | None = None
    positions: Positive | None = None
    generator_ratio: Annotated[float, Field(gt=0, le=1), BeforeValidator(_number)] | None = None
    residual: bool | None = None
    cells: Positive | None = None

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.heads and self.kv_heads and self.heads % self.kv_heads:
            raise ValueError(
                f"model.kv_heads ({self.kv_heads}) must divide model.heads ({self.heads})"
            )
        if self.head_width and self.head_width % 2:
            raise ValueError("model.head_width must be even, since rotary positions turn pairs")
        if self.width and self.heads and not self.head_width and self.width % (2 * self.heads):
            raise ValueError(
                f"model.width ({self.width}) must be a multiple of twice model.heads "
                f"({self.heads}). Only a causal model can have a model.head_width of its own"
            )
        if self.width and self.cells and self.width % self.cells:
            raise ValueError(f"model.cells ({self.cells}) must divide model.width ({self.width})")
        if self.context and self.positions and self.context > self.positions:
            raise ValueError(
                f"model.context ({self.context}) is more than the {self.positions} positions that "
                "the model has. Lower it, or pretrain with more model.positions"
            )
        return self


class OptimSettings(Section):
    kind: Literal["muon", "adamw", "adam", "sgd"] = "muon"
    # Larger rates would not diverge but overflow inside torch.
    lr: Annotated[float, Field(gt=0, le=1e30), BeforeValidator(_number)] | None = Field(
        default=None, description="a number, above 0 and at most 1e30"
    )
    embedding_lr_scale: Amount | None = None
    head_lr_scale: Amount | None = None
    vector_lr_scale: Amount | None = None
    betas: Annotated[list[Share], Field(min_length=2, max_length=2)] = [0.9, 0.95]
    eps: Rate = 1e-10
    momentum: Share | None = None
    weight_decay: Amount | None = None
    bias_correction: bool = True
    clip: Amount = 1.0


class ScheduleSettings(Section):
    kind: Literal["constant", "linear", "square", "cosine", "inverse-sqrt", "multistep", "wsd"] = (
        "wsd"
    )
    warmup_steps: Count | None = None
    warmup_ratio: Share | None = None
    warmup_epochs: Amount | None = None
    start_lr: Amount | None = None
    min_lr: Amount | None = None
    decay_ratio: Fraction | None = None
    decay_start: Count | None = None
    decay_interval: Positive | None = None
    decay_count: Positive = 4
    decay_factor: Annotated[float, Field(gt=0, le=1), BeforeValidator(_number)] = 0.5


class TrainSettings(Section):
    steps: Positive | None = None
    epochs: Rate | None = None
    tokens: Positive | None = None
    seed: Count = 0
    batch_size: Positive | None = None
    batch_tokens: Positive | None = None
    micro_batch_size: Positive | None = None
    device: str = Field(
        default="auto",
        pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$",
        description="auto, cpu, mps, cuda or cuda:N",
    )
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    compile: bool | Literal["auto"] = "auto"
    kernels: bool | Literal["auto"] = "auto"
    recompute: bool = False
    average_ratio: Fraction = 0.0
    best_by: str | None = None
    target: Annotated[float, BeforeValidator(_number)] | None = None
    patience: Positive | None = None
    init_from: str | None = None
    keep_optimizer: bool = False
    branch_from: str | None = None
    log_every: Positive | None = None
    eval_every: Positive | None = None
    eval_tokens: Count | None = None
    save_every: Positive | None = None
    keep: Positive = 3
    mlperf_log: bool = False


class Settings(Section):
    data: DataSettings = Field(default_factory=DataSettings)
    tokenizer: TokenizerSettings = Field(default_factory=TokenizerSettings)
    task: TaskSettings = Field(default_factory=TaskSettings)
    model: ModelSettings = Field(default_factory=ModelSettings)
    optim: OptimSettings = Field(default_factory=OptimSettings)
    schedule: ScheduleSettings = Field(default_factory=ScheduleSettings)
    train: TrainSettings = Field(default_factory=TrainSettings)
