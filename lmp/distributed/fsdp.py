"""`fsdp`: every process has some rows of each weight, and FSDP2 gathers a block when it is needed.

Each micro-batch's gradients are reduced at once, so that they are never kept whole. The optimizer
sees this process's rows as plain tensors, so it needs to know nothing of DTensor.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from lmp.distributed.strategy import Collate, Distributed, Totals
from lmp.errors import InputError
from lmp.hardware import devices, host
from lmp.tensorfile import Outline


class Fsdp(Distributed):
    holds_whole_model = False

    def reduce(self, sums: Mapping[str, Tensor]) -> dict[str, Tensor]:
        for name, sharded in self._sharded.items():
            if sharded.grad is not None:
                self.parameters[name].grad, sharded.grad = sharded.grad.to_local(), None
        return super().reduce(sums)

    def gradient_norm(self) -> Tensor:
        return self._joint_norm(list(self.parameters.values()))

    def map_matrices(
        self, function: Callable[[Tensor], Tensor], stack: Tensor, rows: int
    ) -> Tensor:
        """Exchange shards so that each rank has a few whole matrices, apply, and exchange back."""
        count, own_rows, columns = stack.shape
        share, height = self._share(count), self._share(rows)
        outgoing = stack.new_zeros(self.processes * share, height, columns)
        outgoing[:count, :own_rows] = stack
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing)

        whole = incoming.unflatten(0, (self.processes, share)).transpose(0, 1).flatten(1, 2)
        if (real := min(share, count - self.rank * share)) > 0:
            whole[:real, :rows] = function(whole[:real, :rows].contiguous())
        back = whole.unflatten(1, (self.processes, height)).transpose(0, 1).flatten(0, 1)
        dist.all_to_all_single(outgoing, back.contiguous())
        return outgoing[:count, :own_rows]

    def outlines(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Outline]:
        parts = self.all_gather(super().outlines(tensors))
        return {
            name: Outline((sum(part[name].shape[0] for part in parts), *shape[1:]), dtype)
            for name, (shape, dtype) in parts[0].items()
        }

    def _whole(self, tensors: Mapping[str, Tensor], name: str, outline: Outline) -> Tensor:
        own, shape = tensors[name], outline.shape
        padded = own.new_zeros(self._share(shape[0]), *shape[1:])
        padded[: len(own)] = own
        if not self.is_main:
            dist.gather(padded, None, 0)
            return own
        parts = own.new_empty(self.processes, *padded.shape)
        dist.gather(padded, list(parts), 0)
        return parts.flatten(0, 1)[: shape[0]]

    def _place(self) -> dict[str, Tensor]:
        host.return_freed_memory()
        if scalars := [name for name, x in self.objective.model.weights().items() if not x.ndim]:
            raise InputError(f"fsdp cannot divide the scalar {scalars[0]}. Give it the shape [1].")
        mesh = DeviceMesh.from_group(dist.group.WORLD, self.device.type)  # type: ignore[arg-type]
        # Until they are loaded, the module's weights are only address space and take no memory.
        model, whole = self.objective.model, MixedPrecisionPolicy()
        # The CPU kernels read fp32 weights. A block's input and the sums of gradients stay fp32.
        halved = model.gathers_in_16_bits and not model.kernels
        dtype = devices.DTYPES[self.precision if halved else "fp32"]
        narrow = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        for block in () if model.gathers_in_16_bits else model.all_blocks():
            block.register_forward_hook(_using_every_weight)
        for unit in (*model.all_blocks(), self.objective):
            fully_shard(unit, mesh=mesh, mp_policy=whole if unit is self.objective else narrow)
            # The losses are divided by global counts already, so their gradients are added.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
        self._sharded = model.weights()
        return {name: value.detach().to_local() for name, value in self._sharded.items()}

    def release(self) -> None:
        super().release()
        self._sharded = {}

    def _evaluate_own(self, examples: Sequence[Any], collate: Collate) -> Totals:
        sums = super()._evaluate_own(examples, collate)
        self.objective.reshard()  # FSDP keeps the root's weights gathered for a backward pass
        return sums

    def _own_part(self, whole: Tensor) -> Tensor:
        height = self._share(len(whole))
        return whole[self.rank * height :][:height]

    def _share(self, count: int) -> int:
        """Return the rows per rank as FSDP2 shards them. The last ranks may get fewer, or none."""
        return math.ceil(count / self.processes)


def _using_every_weight(block: nn.Module, _: Any, output: Any) -> Any:
    """Give a weight that this process did not use, such as an expert's, a gradient of zero.

    FSDP2 reduces only the gradients that there are, so the processes would add up different ones.
    """
    trained = [value.flatten()[0] for value in block.parameters() if value.requires_grad]
    if not (trained and torch.is_grad_enabled()):
        return None
    nothing = 0 * torch.stack(trained).sum()
    return output + nothing if isinstance(output, Tensor) else (output[0] + nothing, *output[1:])
