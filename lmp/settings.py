"""Declare the settings that every run has, and the helpers to declare more.

A setting is a field of a `Section`. Its type gives the allowed values, its docstring the meaning,
and `setting` or `automatic` any `Rules`. Validation, resuming, `lmp settings` and docs/settings.md
all follow from that one declaration. Tasks and models declare theirs in their own packages.
"""

import json
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Generic, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator
from typing_extensions import TypeVar

from lmp.errors import InputError

Overrides = dict[str, Any]
"""Overrides map dotted keys to values, from a recipe, a file or `--set`: {"optim.lr": 0.01}."""

RELIABLE_TOKENS = 2**15
"""A loss over this many tokens is usually within about 1% of the whole validation text's."""

_MULTIPLES = {"k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}


@dataclass(frozen=True)
class Rules:
    """These rules say how a setting is chosen, inherited and allowed to change."""

    automatic: bool = False
    """Unless it is given, it is chosen from the budget, the data or the hardware."""
    on_resume: Literal["fixed", "free", "rounding", "moved"] = "fixed"
    """On resume, a "free" setting may change, a "rounding" one at the cost of bit-exactness, and
    a "moved" one if it still names the same text."""
    on_branch: Literal["kept", "inherited", "reset"] = "inherited"
    """With --branch-from, the parent's value is required, is the default, or is ignored."""
    on_init_from: Literal["kept", "inherited", "reset"] = "reset"
    """This is `on_branch` for --init-from. Only a run of the same task passes a value on."""
    on_eval: bool = False
    """If true, `lmp eval` accepts the setting, which says how to read the data to score."""
    group: str | None = None
    """The settings of one group are alternatives, so a later one replaces the others."""
    only_with: tuple[str, Any] | None = None
    """A later override that gives this key another value removes the setting."""
    only_for: str | None = None
    """A later override of a setting of this group removes the setting."""
    opt_in: bool = False
    """The setting has an effect only on the tasks whose spec lists it."""
    if_not_stored: Any = None
    """A run that was stored before the setting existed behaves as if it had this value."""


def setting(default: Any = None, **rules: Any) -> Any:
    """Declare a setting that has `Rules`."""
    return Field(default, json_schema_extra=rules)


def automatic(**rules: Any) -> Any:
    """Declare a setting that is chosen when a run starts. In a draft it may still be None."""
    return setting(automatic=True, **rules)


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


# These come after the range in an `Annotated`, or messages could not name the range.
WHOLE, NUMBER = BeforeValidator(_count), BeforeValidator(_number)
Positive = Annotated[int, Field(ge=1, lt=2**63), WHOLE]
Count = Annotated[int, Field(ge=0, lt=2**63), WHOLE]
AboveZero = Annotated[float, Field(gt=0), NUMBER]
AtLeastZero = Annotated[float, Field(ge=0), NUMBER]
BelowOne = Annotated[float, Field(ge=0, lt=1), NUMBER]
Fraction = Annotated[float, Field(ge=0, le=1), NUMBER]
Sources = Annotated[list[str], BeforeValidator(lambda x: [x] if isinstance(x, str) else x)]


class Section(BaseModel):
    """A section holds the settings of one table of config.toml."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)
    usual_rules: ClassVar[dict[str, Any]] = {}
    """These rules apply to each setting of the section that does not override them."""

    @field_validator("kind", "document", "device", "precision", mode="before", check_fields=False)
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value

    @classmethod
    def rules(cls, name: str) -> Rules:
        own: Any = cls.model_fields[name].json_schema_extra or {}
        return Rules(**cls.usual_rules | own)

    def fill(self, **values: Any) -> None:
        """Give these values to the settings that were neither given nor filled before."""
        for name, value in values.items():
            if getattr(self, name) is None or name not in self.model_fields_set:
                setattr(self, name, value)

    def check(self) -> None:
        """Refuse values that contradict each other. Automatic ones may still be None."""


class DataSettings(Section):
    usual_rules = {"on_eval": True}

    train: Sources = setting([], on_resume="moved", on_eval=False)
    """This is the DATA to train on: files, folders, globs, `hf:NAME` or `builtin:python`."""
    valid: Sources = setting([], on_resume="moved", on_eval=False)
    """This is the DATA to validate on. Without it, a part of the training data is held out."""
    keep_apart: bool = setting(True, automatic=True, if_not_stored=False)
    """A folder's validation and test splits, and all copies of validation text, are not trained
    on."""
    weights: list[AboveZero] = setting([], opt_in=True, on_eval=False)
    """Batches draw from the training sources in these proportions, one number for each source."""
    field: str | None = setting(opt_in=True, on_resume="moved")
    """This column holds the text, a translation's source, the words to tag or the passage."""
    pair_field: str | None = setting(opt_in=True, on_resume="moved")
    """This column holds the second text of a pair, a translation's target or the question."""
    label_field: str | None = setting(opt_in=True, on_resume="moved")
    """This column holds the label, the tags or the answers."""
    encoding: str | None = setting(on_resume="moved")
    """Text files that are not Unicode are read in this encoding, such as cp1252."""
    document: Literal["file", "paragraph", "line"] = setting("file", opt_in=True)
    """This chooses what one document is in plain text."""
    separator: str | None = setting(opt_in=True)
    """In plain text, this string ends a document, and is itself left out."""
    skip_bad: bool = setting(False, on_resume="moved")
    """Files that cannot be read, and bad rows however many, are left out with a warning."""
    keep_secrets: bool = setting(False, if_not_stored=True)
    """Private keys, and files such as `prod.env` or `id_rsa`, are read like any other text."""
    as_stored: bool = setting(False, if_not_stored=True)
    """Notebooks, mail, subtitles and wiki dumps are read as the markup that they are stored in,
    and the workbooks in a folder are skipped."""
    max_documents: Positive | None = None
    """Only this many documents or examples of the training data are read."""
    max_bytes: Positive | None = setting(opt_in=True)
    """Only about this many bytes are read of the training text, and of validation text on the
    Hub."""
    sample_bytes: Count | None = automatic(opt_in=True, on_eval=False)
    """Only about this many bytes of the training files are read, from all over them. 0 reads them
    all. `--time` chooses it for a corpus that the run could not get through."""

    def check(self) -> None:
        try:
            "".encode(self.encoding or "utf-8")  # Unlike a look-up, this refuses base64.
        except (LookupError, ValueError) as error:
            raise InputError(
                f'data.encoding "{self.encoding}" is not a known encoding. '
                "Use a name such as utf-8, cp1252, latin-1, shift_jis or gb18030."
            ) from error
        if self.weights and len(self.weights) != len(self.train):
            raise InputError(
                f"data.weights has {len(self.weights)} values for {len(self.train)} training "
                "sources. Give one each, and quote a glob to make it one source."
            )


class TokenizerSettings(Section):
    kind: Literal["bpe", "unigram", "char", "whitespace", "imported"] = "bpe"
    """This chooses the tokenizer. An `imported` one comes with a published model."""
    vocab_size: Annotated[int, Field(ge=1, le=2**24), WHOLE] | None = automatic()
    """The vocabulary has at most this many tokens, counting the special tokens and the bytes."""
    min_count: Positive = 1
    """A character that is rarer than this gets no token. For `whitespace`, a word gets none."""
    lowercase: bool = False
    """All text is lower-cased before it is encoded."""
    nfkc: bool = False
    """All text is normalised with Unicode NFKC before it is encoded."""
    line_ends: bool = setting(False, only_with=("tokenizer.kind", "whitespace"))
    """The `whitespace` tokenizer treats each line end as a word."""
    separate: bool = setting(False, opt_in=True)
    """The source and the target language each get a vocabulary of `vocab_size` tokens."""
    source: str | None = setting(on_branch="reset")
    """The run uses the tokenizer of this name, and trains none of its own."""

    def check(self) -> None:
        if self.line_ends and self.kind != "whitespace":
            raise InputError(
                "tokenizer.line_ends is for the whitespace tokenizer. The others always keep them."
            )


class TaskSettings(Section):
    """A task with settings of its own extends this."""

    usual_rules = {"on_init_from": "inherited"}

    kind: str = setting("causal", on_branch="kept")
    """This chooses what the model learns to do."""


class ModelSettings(Section):
    """A model with settings of its own extends this."""

    usual_rules = {"on_init_from": "kept"}

    kind: str = setting()
    """This chooses the architecture. The task decides whether `transformer` is a decoder, an
    encoder or an encoder-decoder."""
    # Parameters are counted by building the model on the meta device. The limit keeps that fast.
    layers: Annotated[int, Field(ge=1, le=1000), WHOLE] = automatic()
    """The model has this many layers. A translation model has as many on each side."""
    width: Positive = automatic()
    """Each token's hidden state has this many features."""
    context: Positive = automatic(on_init_from="reset", on_branch="kept")
    """A training sequence has at most this many tokens. For conversations, pairs and labelled
    examples, the default is raised until 99% of them fit, as far as the model allows."""
    dropout: BelowOne = automatic(on_init_from="reset")
    """This share of the embeddings and of each layer's outputs is dropped in training. In
    pretraining it is 0 unless the text is repeated many times. With `init_from`, the default is
    what that model was trained with."""

    def width_multiple(self) -> int:
        """Return the number that an automatic width must be a multiple of."""
        return 2


class LoraSettings(Section):
    usual_rules = {"on_branch": "kept"}

    rank: Annotated[int, Field(ge=0, le=1024), WHOLE] = automatic(if_not_stored=0)
    """With `init_from`, the weights are frozen and adapters of this rank are trained. 0 trains all
    the weights. The default is 16 if those would not fit, or would learn less in the time."""
    alpha: AboveZero | None = automatic()
    """An adapter's update is scaled by `alpha` / `rank`, by default 2."""
    base_bits: Literal[16, 4] | None = automatic()
    """The frozen matrices have this many bits for each weight. The default is 16 if that fits."""
    base: str | None = automatic()
    """The frozen weights came from this model. An export of the adapters names it."""
    rounded: bool | None = automatic()
    """The frozen weights have fewer bits than those of `base`, so an export holds them too."""


class OptimSettings(Section):
    kind: str = setting("muon", on_branch="kept")
    """This chooses the optimizer. `muon` trains the blocks' matrices with Muon and all else with
    AdamW. The others train every parameter."""
    # Larger learning rates would not diverge but overflow inside torch.
    lr: Annotated[
        float, Field(gt=0, le=1e30, description="a number, above 0 and at most 1e30"), NUMBER
    ] = automatic()
    """This is the peak learning rate of the blocks' matrices."""
    sparse_tables: bool = automatic(on_branch="kept", if_not_stored=False)
    """The embeddings and the head are trained by RMSprop with one moment for each row, which
    leaves alone the rows of the tokens that a step did not use."""
    embedding_lr_scale: AtLeastZero = automatic()
    """The embeddings' learning rate is this multiple of `lr`. 0 freezes them."""
    head_lr_scale: AtLeastZero = automatic()
    """The output head's learning rate is this multiple of `lr`. 0 freezes it. A tied embedding
    counts as a head, as BERT's and ELECTRA's do in pretraining."""
    vector_lr_scale: AtLeastZero = automatic()
    """The learning rate of norm weights and biases is this multiple of `lr`. 0 freezes them."""
    betas: Annotated[list[BelowOne], Field(min_length=2, max_length=2)] = automatic()
    """These are the decay rates of Adam's two moments."""
    eps: AboveZero = 1e-10
    """Adam adds this to its denominator."""
    momentum: BelowOne = automatic()
    """This is the momentum of Muon or SGD."""
    weight_decay: AtLeastZero = automatic()
    """Matrices and embeddings shrink by `lr` times this in each step. With `adam` and `sgd`, it is
    added to the gradient instead. Vectors never decay."""
    bias_correction: bool = True
    """Adam corrects the bias of its moments. BERT's original Adam does not."""
    clip: AtLeastZero = 1.0
    """The gradient is scaled down to at most this norm. 0 turns clipping off."""

    def lr_scale(self, role: str) -> float:
        return 1.0 if role == "matrix" else getattr(self, f"{role}_lr_scale")


class ScheduleSettings(Section):
    kind: Literal["constant", "linear", "square", "cosine", "inverse-sqrt", "multistep", "wsd"] = (
        "wsd"
    )
    """This chooses how the learning rate changes after the warmup."""
    warmup_steps: Count = automatic(group="warmup")
    """The learning rate rises to its peak over this many steps."""
    warmup_ratio: BelowOne | None = setting(group="warmup")
    """The warmup takes this share of the steps."""
    warmup_epochs: AtLeastZero | None = setting(group="warmup")
    """The warmup takes this many passes over the data."""
    start_lr: AtLeastZero | None = None
    """The warmup starts from this learning rate. Without it, that is 0, or 1% of the peak under
    `multistep`."""
    min_lr: AtLeastZero = 0.0
    """`wsd`, `cosine` and `square` end at this learning rate."""
    decay_ratio: Fraction | None = automatic()
    """`wsd` decays over this last share of the steps, by default 0.65."""
    decay_start: Count | None = automatic(on_branch="reset")
    """`multistep` first cuts the learning rate at this step."""
    decay_interval: Positive | None = automatic(on_branch="reset")
    """`multistep` waits this many steps between its cuts."""
    decay_count: Positive = 4
    """`multistep` cuts the learning rate this many times."""
    decay_factor: Annotated[float, Field(gt=0, le=1), NUMBER] = 0.5
    """Each cut of `multistep` multiplies the learning rate by this."""


class TrainSettings(Section):
    steps: Positive = automatic(group="budget")
    """The run makes this many updates."""
    earlier_plans: list[Annotated[list[Positive], Field(min_length=2, max_length=2)]] = setting(
        [], on_branch="reset", only_for="budget"
    )
    """A run with `--time` notes here each time that it planned again, as the step that it was at
    and the `steps` that it had aimed for. The rest of the schedule was then stretched to fit."""
    epochs: AboveZero | None = setting(group="budget")
    """The run makes this many passes over the data. It stores them as `steps`."""
    tokens: Positive | None = setting(group="budget")
    """The run trains on this many tokens. It stores them as `steps`."""
    seed: Count = setting(0, on_branch="kept")
    """The seed decides the initial weights, the order of the data and the dropout masks."""
    batch_size: Positive | None = automatic(group="batch", on_branch="kept")
    """One update covers this many sequences, over all processes."""
    batch_tokens: Positive | None = automatic(group="batch", on_branch="kept")
    """One update covers about this many tokens, over all processes."""
    candidates: Count | None = automatic(opt_in=True, on_init_from="inherited", if_not_stored=0)
    """Training uses a sampled softmax, which scores each target against this many tokens drawn
    from the vocabulary. 0 gives the full softmax, which validation always uses."""
    start_from_counts: bool | None = automatic(opt_in=True, if_not_stored=False)
    """The embedding and the head start from the counts of neighbouring tokens in the training
    text, and not from random values."""
    micro_batch_size: Positive = automatic(on_resume="rounding")
    """A process computes this many sequences at once, and accumulates their gradients."""
    device: Annotated[
        str,
        Field(
            pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$", description="auto, cpu, mps, cuda or cuda:N"
        ),
    ] = setting("auto", on_resume="rounding")
    """The model trains on this device. `auto` takes a GPU if there is one."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = setting("auto", on_resume="rounding")
    """Matrices are multiplied in this precision. `auto` takes bf16 where the hardware has it, fp16
    with loss scaling on older GPUs, and otherwise fp32."""
    compile: bool | Literal["auto"] = setting("auto", on_resume="rounding")
    """The model runs under `torch.compile`. `auto` compiles a Transformer that pretrains for more
    than five minutes without the CPU kernels."""
    kernels: bool | Literal["auto"] = setting("auto", on_resume="rounding")
    """On a CPU, the model runs on lmp's C++ kernels, provided that there is a C++ compiler."""
    recompute: bool = setting(False, on_resume="rounding")
    """Each block repeats its forward pass in the backward pass, which saves the memory of its
    activations. This is also called activation checkpointing."""
    deterministic: bool = setting(True, on_resume="rounding")
    """On CUDA, torch uses only algorithms that give the same bits every time. Without that,
    attention may be faster, and a run no longer repeats or resumes bit for bit."""
    workers: Annotated[int, Field(ge=0, le=256), WHOLE] | None = setting(on_resume="free")
    """On Linux, this many processes build the batches ahead of their steps. Without it, a GPU gets
    up to 12 spare cores, and a CPU none."""
    weight_stashing: bool = setting(False, on_branch="kept", on_init_from="reset")
    """Under `--strategy pipeline`, the pipeline is never flushed, and each gradient is one update
    old."""
    average_ratio: Fraction = 0.0
    """The run also keeps the mean of its weights over this last share of the steps. That is the
    checkpoint `average`, and is scored as `valid/average/…`."""
    best_by: str = setting()
    """This validation score chooses the checkpoint `best`. The loss settles ties."""
    target: Annotated[float, NUMBER] | None = None
    """The run stops once the score `best_by` is this good. If it ends without that, the command
    exits with status 1."""
    patience: Positive | None = None
    """The run stops after this many validations in a row without a better score."""
    init_from: str | None = setting(group="parent", on_branch="reset")
    """A new run starts from the weights of `NAME[:CHECKPOINT]`, a Hugging Face folder or
    `hf:ORG/MODEL`."""
    keep_optimizer: bool = setting(False, on_branch="reset")
    """A run that starts with `init_from` takes over the optimizer's state too."""
    branch_from: str | None = setting(group="parent")
    """A new run goes on from `NAME[:CHECKPOINT]`, with its settings, its optimizer and its
    position in the data."""
    log_every: Positive = automatic(on_resume="free")
    """The training metrics are recorded once in this many steps."""
    eval_every: Positive = automatic(on_resume="free", on_branch="reset")
    """The model is validated once in this many steps. A run with `patience` or `target` must keep
    the value that it started with."""
    eval_at_start: bool = setting(False, on_branch="reset", if_not_stored=False)
    """The model is also validated at step 0, as it is by default with `init_from`. That score is
    only for comparison, and never counts as the best."""
    eval_tokens: Count = automatic(on_branch="reset")
    """Validation during training scores this many tokens of each set. 0 scores them all."""
    save_every: Positive = automatic(on_resume="free", on_branch="reset")
    """A checkpoint is saved once in this many steps."""
    keep: Positive = setting(3, on_resume="free")
    """This many of the newest checkpoints are kept, beside the best one and the one at which `wsd`
    starts its decay."""
    mlperf_log: bool = False
    """The run writes `mlperf.log` in its folder, and by default validates after each epoch."""

    def planned_at(self, step: int) -> int:
        """Return the steps that the run aimed for after it had taken this many."""
        return next((steps for until, steps in self.earlier_plans if step < until), self.steps)

    def position(self, step: int) -> float:
        """Return the step of the first plan that is as far along the schedule as this one is."""
        position, since = 0.0, 0
        for until, steps in [*self.earlier_plans, [step, self.steps]]:
            if (end := min(step, until)) > since:
                position += (self.planned_at(0) - position) * (end - since) / (steps - since)
                since = end
        return position if self.earlier_plans else step

    def check(self) -> None:
        untils = [*(until for until, _ in self.earlier_plans), self.steps or 2**63]
        if untils != sorted({*untils}) or any(until >= aim for until, aim in self.earlier_plans):
            raise InputError("train.earlier_plans does not lead to train.steps. Leave it out.")


OwnTask = TypeVar("OwnTask", bound=TaskSettings, default=TaskSettings, covariant=True)
OwnModel = TypeVar("OwnModel", bound=ModelSettings, default=ModelSettings, covariant=True)


@dataclass(frozen=True)
class Settings(Generic[OwnTask, OwnModel]):
    """This holds all the settings of a run. The task and the model type their own sections."""

    data: DataSettings
    tokenizer: TokenizerSettings
    task: OwnTask
    model: OwnModel
    lora: LoraSettings
    optim: OptimSettings
    schedule: ScheduleSettings
    train: TrainSettings

    def check(self) -> None:
        for section in vars(self).values():
            section.check()

    def select(self, **rules: Any) -> Overrides:
        """Return the values by dotted key, of all the settings or of those with these `Rules`."""
        return {
            f"{table}.{name}": value
            for table, section in vars(self).items()
            for name, value in section
            if rules.items() <= vars(section.rules(name)).items()
        }

    def defining(self) -> Overrides:
        """Return the settings that cannot change once the run has started."""
        stops_early = self.train.patience or self.train.target is not None
        interval = {"train.eval_every": self.train.eval_every} if stops_early else {}
        first_plan = {"train.steps": self.train.planned_at(0), "train.earlier_plans": []}
        return self.select(on_resume="fixed") | interval | first_plan

    def tables(self) -> dict[str, dict[str, Any]]:
        """Return the values that are set, as config.toml holds them."""
        return {table: without_none(dict(section)) for table, section in vars(self).items()}


Draft = Settings
"""A draft is the settings of a run that is being planned. Its automatic ones may still be None."""


def without_none(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def differences(old: Overrides, new: Overrides, keys: Container[str] | None = None) -> list[str]:
    """Return a line for each of `keys` (default: all) that `new` gives another value than `old`."""
    return [
        f"  {key}: {_show(old.get(key))} -> {_show(value)}"
        for key, value in new.items()
        if (keys is None or key in keys) and value != old.get(key)
    ]


def _show(value: object) -> str:
    return "not set" if value is None else json.dumps(value, ensure_ascii=False)
