"""Build one of transformers' models as a `Network`, without any values."""

import inspect
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from lmp import extras
from lmp.errors import InputError
from lmp.kernels.plain import compute_dtype, widened
from lmp.models.base import Network
from lmp.models.hosted import MULTI_LABEL, HostedSettings
from lmp.models.parameters import Declaration, Role, constant, normal
from lmp.settings import Settings

DROPOUT = re.compile(r"(dropout(_prob|_rate)?|pdrop)$")
_ON_ATTENTION_WEIGHTS = re.compile(r"att(entio)?n")
# What follows the head would change at least one of these.
_PROBE = (-30.0, 3.0, 70.0)
_OUTLINES: dict[str, Any] = {}


def library() -> Any:
    extras.require("transformers", "A model of this family")
    import transformers

    return transformers


@contextmanager
def quietly() -> Iterator[None]:
    """Hide transformers' bars and notices, which speak of its own arguments."""
    logging = library().logging
    bars, verbosity = logging.is_progress_bar_enabled(), logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def configuration(values: dict[str, Any]) -> Any:
    """Build the configuration with transformers' own class, never with a model's code."""
    classes, kind = library().CONFIG_MAPPING, values["model_type"]
    if kind not in classes:
        raise InputError(f'This transformers has no "{kind}": pip install -U transformers')
    own = {key: value for key, value in values.items() if key != "auto_map"}
    return classes[kind].from_dict(json.loads(json.dumps(own), object_hook=_with_infinity))


def _with_infinity(value: dict[str, Any]) -> Any:
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def transposed_weights(module: nn.Module) -> list[str]:
    """Name the matrices that are stored as [inputs, outputs], as GPT-2's are."""
    layers = module.named_modules()
    return [f"{path}.weight" for path, layer in layers if type(layer).__name__ == "Conv1D"]


class Hosted(Network):
    """The module runs as one piece, so `blocks` is empty, and `all_blocks` has its layers."""

    auto_class: ClassVar[str]
    """This ends the name of the class that builds the model, as in AutoModelFor..."""
    hosted: Any

    def __init__(self, settings: Settings[Any, HostedSettings], vocab_size: int) -> None:
        super().__init__(settings, vocab_size)
        self.positions = settings.model.positions or self.context
        self._layers = settings.model.layers
        self._has_16_bits = bool(settings.lora.rank or settings.lora.base_bits)
        config = self.configured(settings)
        _set_dropout(config, settings.model.dropout)
        self.hosted = self.build(config)
        self.transposed = transposed_weights(self.hosted)
        for name in self.transposed:
            inputs, outputs = self.hosted.get_parameter(name).shape
            linear = nn.utils.skip_init(nn.Linear, inputs, outputs, device=self.device)
            self.hosted.set_submodule(name.removesuffix(".weight"), linear)
        self._declare()
        self._takes = inspect.signature(self.hosted.forward).parameters
        self.blocks = nn.ModuleList()
        self._has_plain_head: bool | None = None
        for layer in self.hosted.modules():
            if self._has_16_bits and isinstance(layer, nn.Embedding):
                layer.__class__ = _widening(type(layer))
        for layer in self._experts() if self._has_16_bits else ():
            layer.__class__ = type(type(layer).__name__, (_Casting, type(layer)), {})
        self.train()

    @classmethod
    def configured(cls, settings: Settings[Any, HostedSettings]) -> Any:
        values = json.loads(settings.model.config)
        if labels := getattr(settings.task, "labels", None):
            values["id2label"] = dict(enumerate(labels))
            values["label2id"] = {label: number for number, label in enumerate(labels)}
            has_several = getattr(settings.task, "multi_label", False)
            values["problem_type"] = MULTI_LABEL if has_several else None
        elif cls.auto_class == "ForQuestionAnswering":
            values = {k: v for k, v in values.items() if k not in ("id2label", "label2id")}
        values.pop("num_labels", None)
        with quietly():
            return configuration(values)

    @classmethod
    def build(cls, config: Any) -> Any:
        from transformers.initialization import no_init_weights

        auto = getattr(library(), f"AutoModel{cls.auto_class}")
        with quietly(), no_init_weights(), extras.without_hub_kernels():
            try:
                module = auto.from_config(config, dtype=torch.float32, trust_remote_code=False)
            except ValueError as error:
                raise InputError(
                    f"transformers cannot build a {config.model_type} for this task: "
                    f"{str(error).splitlines()[0]}"
                ) from error
        module.tie_weights()
        return module

    @classmethod
    def exported(cls, module: Any) -> Any:
        """Return the part of the module that an export holds."""
        return module

    @classmethod
    def outline(cls, settings: Settings, vocab_size: int) -> Self:
        """Planning asks for this dozens of times, and transformers takes a while to build it."""
        sections = settings.model, settings.task, settings.lora, settings.optim
        key = repr((cls, vocab_size, settings.train.candidates, sections))
        if key not in _OUTLINES:
            _OUTLINES[key] = super().outline(settings, vocab_size)
        return _OUTLINES[key]

    def _declare(self) -> None:
        """Only a new head keeps these initial values. All else is loaded."""
        in_blocks = {value for block in self.all_blocks() for value in block.parameters()}
        in_body, head = set(self.hosted.base_model.parameters()), self.head_layer
        for name, value in self.hosted.named_parameters():
            role: Role = "matrix" if value in in_blocks else "embedding"
            role = role if value.ndim == 2 else "vector"
            if (head is not None and value is head.weight) or value not in in_body:
                role = "head" if value.ndim == 2 else "vector"
            initializer = normal(0.02) if value.ndim > 1 else constant("bias" not in name)
            value.declaration = Declaration(tuple(value.shape), role, initializer)

    @property
    def head_layer(self) -> Any:
        """Return the layer that has a row for each token, if there is one."""
        return self.hosted.get_output_embeddings()

    def run(self, **inputs: Any) -> Any:
        """Call the module with those of the inputs that it takes."""
        return self.hosted(**{key: value for key, value in inputs.items() if key in self._takes})

    def before_head(self, **inputs: Any) -> Tensor:
        """Return the head's input if its output is the logits, and otherwise the logits.

        Only the first lets the loss leave out positions and work in chunks. So the head is made to
        answer with a probe, which comes out changed if the model caps or scales its logits.
        """
        if self._has_plain_head is None:
            with torch.no_grad(), torch.random.fork_rng(devices=[self.device] * self._is_on_gpu):
                self._has_plain_head = self._passes_probe(inputs)
        if self._has_plain_head:
            return self._tapped(inputs)[0][0]
        return self.whole_logits(**inputs).logits

    @property
    def _is_on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def _passes_probe(self, inputs: dict[str, Any]) -> bool:
        if type(self.head_layer) is not nn.Linear or not self.takes_head(self.head_layer):
            return False
        short = {key: x[:1, :8] if isinstance(x, Tensor) else x for key, x in inputs.items()}
        try:
            seen, logits = self._tapped(short)
        except RuntimeError:  # What follows the head needs all its columns.
            return False
        return len(seen) == 1 and logits.tolist() == [[[*_PROBE]]]

    def _tapped(self, inputs: dict[str, Any]) -> tuple[list[Tensor], Tensor]:
        seen: list[Tensor] = []

        def tap(hidden: Tensor) -> Tensor:
            seen.append(hidden)
            return torch.tensor([[_PROBE]], device=hidden.device)

        with _computing(self.head_layer, tap):
            return seen, self.run(**inputs).logits

    def takes_head(self, head: nn.Linear) -> bool:
        return True

    def whole_logits(self, **inputs: Any) -> Any:
        """Run the module with its own head, which may be frozen in 16 bits."""
        if type(head := self.head_layer) is not nn.Linear:
            return self.run(**inputs)
        with _computing(head, lambda x: self.ops().linear(x, head.weight, head.bias).float()):
            return self.run(**inputs)

    @cached_property
    def _own_blocks(self) -> list[nn.Module]:
        lists = (own for own in self.hosted.modules() if isinstance(own, nn.ModuleList))
        return [*max(lists, key=lambda own: sum(map(torch.numel, own.parameters())), default=())]

    def all_blocks(self) -> Sequence[nn.Module]:
        return self._own_blocks

    def stored_name(self, path: str) -> str:
        return path.removeprefix("hosted.")

    def stored_buffers(self) -> dict[str, Tensor]:
        return self._persistent(dict(self.named_buffers()))

    def _persistent(self, buffers: dict[str, Tensor]) -> dict[str, Tensor]:
        def is_kept(path: str) -> bool:
            owner, _, name = path.rpartition(".")
            return name not in self.get_submodule(owner)._non_persistent_buffers_set

        return {self.stored_name(path): value for path, value in buffers.items() if is_kept(path)}

    def part_name(self, name: str) -> str:
        return name.rpartition(".")[0]

    def roles(self) -> dict[str, Role]:
        return {name: declared.role for name, declared in self.declarations.items()}

    def tables(self) -> list[nn.Parameter]:
        layers = self.hosted.get_input_embeddings(), self.head_layer
        plain = (layer for layer in layers if isinstance(layer, nn.Embedding | nn.Linear))
        experts = [value for layer in self._experts() for value in layer.parameters()]
        return [layer.get_parameter("weight") for layer in plain] + experts

    def _experts(self) -> list[nn.Module]:
        """Return the layers that hold all the experts of a block in a few tensors."""
        layers = (one for one in self.hosted.modules() if type(one).__name__.endswith("Experts"))
        return [layer for layer in layers if any(x.ndim == 3 for x in layer.parameters(False))]

    def is_linear(self, layer: nn.Module) -> bool:
        is_plain = type(layer) is nn.Linear or type(layer).__name__ == "FalconLinear"
        return is_plain and layer not in self._never_called

    @cached_property
    def _never_called(self) -> set[nn.Module]:
        """Mamba hands these layers' weights to its scan, which would pass by an adapter."""
        mixers = (one for one in self.hosted.modules() if "Mamba" in type(one).__name__)
        named = (child for mixer in mixers for child in mixer.named_children())
        return {layer for name, layer in named if name in ("x_proj", "dt_proj", "out_proj")}

    def flops_per_token(self) -> int:
        head = (4 if self._has_16_bits else 6) * self.parameter_count("head")
        attention = 12 * self._layers * self.width * self.context
        return Network.flops_per_token(self) + head + attention

    def block_bytes(self, value_bytes: int, fused: bool) -> int:
        """Add a block's share of the logits, which the model may need whole."""
        config = json.dumps(self.hosted.config.to_diff_dict())
        may_transform = re.search(r'logit\w*": [0-9]', config)
        has_bias = getattr(self.head_layer, "bias", None) is not None
        logits = 16 * self.vocab_size * bool(may_transform or has_bias)
        return (40 + 24 * value_bytes) * self.width + logits // self._layers


@contextmanager
def _computing(layer: Any, forward: Callable[[Tensor], Tensor]) -> Iterator[None]:
    layer.forward = forward
    try:
        yield
    finally:
        del layer.forward


class _Widening(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        return widened(super().forward(input))


class _Casting(nn.Module):
    """Experts that are stored in 16 bits take the type of the products while they are used."""

    def forward(self, hidden: Tensor, *routing: Any, **named: Any) -> Tensor:
        dtype = compute_dtype(hidden)
        cast = {name: value.to(dtype) for name, value in self.named_parameters(recurse=False)}
        vars(self).update(cast)
        try:
            return super().forward(hidden.to(dtype), *routing, **named).to(hidden.dtype)
        finally:
            for name in cast:
                del vars(self)[name]


def _widening(embedding: type) -> type:
    """Return a class whose rows are in fp32 before a subclass, such as Gemma's, scales them."""
    if embedding is nn.Embedding:
        return _Widening
    return type(embedding.__name__, (embedding, _Widening), {})


def _set_dropout(config: Any, rate: float) -> None:
    """Use the run's rate wherever the model has dropout. As in lmp's own, attention has none."""
    rates = {key: value for key, value in vars(config).items() if DROPOUT.search(key)}
    numbers = {key: value for key, value in rates.items() if isinstance(value, int | float)}
    others = [key for key in numbers if not _ON_ATTENTION_WEIGHTS.search(key)]
    used = [key for key in others if numbers[key]] or others
    for key in numbers:
        setattr(config, key, float(rate or 0) if key in used else 0.0)
