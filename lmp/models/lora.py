"""Freeze a network's weights in 16 or 4 bits, and train low-rank adapters (Hu et al., 2021).

This is applied from outside, to any network: each linear layer is replaced by an `Adapted` one.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache

import torch
from torch import Tensor, nn

from lmp.errors import InputError
from lmp.kernels import frozen
from lmp.kernels.plain import Ops
from lmp.models.base import Module, Network
from lmp.models.parameters import Declaration, constant, parameter, uniform
from lmp.settings import LoraSettings
from lmp.tensorfile import Fetch


class Adapted(Module):
    """A frozen linear layer. With a rank, it adds `scale` times `lora_b @ lora_a` to its weight.

    A layer that fuses several projections has an adapter for each of these `parts`, as PEFT gives
    them: `lora_a` stacks their A, and `lora_b` their B.
    """

    def __init__(
        self, linear: nn.Module, parts: Sequence[int], rank: int, scale: float, bits: int
    ) -> None:
        super().__init__()
        self.parts, self.rank, self.scale = parts, rank, scale
        self.shape = outputs, inputs = linear.get_parameter("weight").shape
        self.weight = _narrowed(linear.get_parameter("weight"))
        self.bias = linear.bias
        self.scales = self.lora_a = self.lora_b = None
        if bits == 4 and inputs % frozen.BLOCK == 0:
            self.weight = _frozen((outputs, inputs // 2), torch.uint8)
            self.scales = _frozen((outputs, inputs // frozen.BLOCK), torch.float32)
        if rank:
            bound = inputs**-0.5
            self.lora_a = parameter("matrix", uniform(-bound, bound), len(parts) * rank, inputs)
            self.lora_b = parameter("matrix", constant(0), outputs, rank)

    def forward(self, x: Tensor, ops: Ops | None = None) -> Tensor:
        up = None if self.lora_b is None else self.up(self.lora_b)
        given = self.weight, self.scales, self.bias, self.lora_a, up
        return (ops or self.ops()).frozen_linear(x, *given)  # type: ignore[arg-type]

    def up(self, lora_b: Tensor) -> Tensor:
        """Return the matrix that maps the outputs of all the parts' A to the layer's outputs."""
        scaled = self.scale * lora_b
        return torch.block_diag(*scaled.split(list(self.parts))) if self.parts[1:] else scaled


def _frozen(size: tuple[int, ...], dtype: torch.dtype) -> nn.Parameter:
    value = nn.Parameter(torch.empty(size, dtype=dtype), requires_grad=False)
    value.declaration = Declaration(size, "matrix", constant(0))  # type: ignore[attr-defined]
    return value


def _narrowed(value: nn.Parameter) -> nn.Parameter:
    """Freeze a parameter that is yet to be loaded, in 16 bits. It stays tied to its twins."""
    value.requires_grad_(False)
    value.data = torch.empty(value.shape, dtype=torch.bfloat16, device=value.device)
    return value


def adaptable(model: Network) -> dict[str, nn.Module]:
    in_blocks = {layer for block in model.all_blocks() for layer in block.modules()}
    layers = ((path, layer) for path, layer in model.named_modules() if layer in in_blocks)
    return {path: layer for path, layer in layers if model.is_linear(layer)}


def apply(model: Network, lora: LoraSettings) -> None:
    """Without a rank, only the storage changes, as for a published model that is not trained."""
    trained = set(model.trained_beside_adapters() if lora.rank else ())
    layers = adaptable(model)
    if lora.rank and not layers:
        raise InputError("This model has no linear layers in blocks to adapt. Use lora.rank=0.")
    if lora.base_bits == 4:
        frozen.bitsandbytes()
    for value in model.parameters():
        value.requires_grad_(value in trained)
    for table in model.tables():
        _narrowed(table)
    scale = (lora.alpha or 0) / (lora.rank or 1)
    for path, layer in layers.items():
        adapted = Adapted(layer, model.parts_of(path), lora.rank or 0, scale, lora.base_bits or 16)
        model.set_submodule(path, adapted)
    model.gathers_in_16_bits = False


def adapted_layers(model: Network) -> dict[str, tuple[str, Adapted]]:
    """Return the path and the layer of each frozen matrix, by the matrix's stored name."""
    layers = ((path, layer) for path, layer in model.named_modules() if isinstance(layer, Adapted))
    return {model.stored_name(f"{path}.weight"): (path, layer) for path, layer in layers}


@contextmanager
def turned_off(model: Network) -> Iterator[None]:
    scales = {layer: layer.scale for layer in model.modules() if isinstance(layer, Adapted)}
    for layer in scales:
        layer.scale = 0.0
    try:
        yield
    finally:
        for layer, scale in scales.items():
            layer.scale = scale


def added_names(model: Network) -> set[str]:
    """Return the stored names of the adapters and the scales, which the plain model lacks."""
    paths = (path for path, _ in adapted_layers(model).values())
    added = (f"{path}.{kind}" for path in paths for kind in ("lora_a", "lora_b", "scales"))
    return {*map(model.stored_name, added)} & model.declarations.keys()


def quantizing(model: Network, fetch: Fetch) -> Fetch:
    """Fetch a plain model's weights for one that holds some of them in 4 bits."""
    sources: dict[str, tuple[str, torch.Size, int]] = {}
    for name, (path, layer) in adapted_layers(model).items():
        if layer.scales is not None:
            sources[name] = name, layer.shape, 0
            sources[model.stored_name(f"{path}.scales")] = name, layer.shape, 1

    @lru_cache(maxsize=1)
    def quantized(name: str, shape: torch.Size) -> tuple[Tensor, Tensor]:
        return frozen.quantized(fetch(name, tuple(shape)))

    def fetch_quantized(name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in sources:
            return fetch(name, shape)
        matrix, whole, part = sources[name]
        return quantized(matrix, whole)[part]

    return fetch_quantized


def merging(model: Network, fetch: Fetch, with_adapters: bool = True) -> Fetch:
    """Fetch the weights of a model with adapters as those of the plain model."""
    layers: Mapping[str, tuple[str, Adapted]] = adapted_layers(model)

    def stored(path: str) -> Tensor:
        name = model.stored_name(path)
        return fetch(name, model.declarations[name].size)

    def fetch_merged(name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in layers:
            return fetch(name, shape)
        path, layer = layers[name]
        scales = None if layer.scales is None else stored(f"{path}.scales")
        weight = frozen.in_16_bits(stored(f"{path}.weight"), scales).float()
        if layer.rank and with_adapters:
            weight.addmm_(layer.up(stored(f"{path}.lora_b")), stored(f"{path}.lora_a"))
        return weight

    return fetch_merged
