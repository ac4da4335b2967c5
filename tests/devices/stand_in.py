"""A device that computes on the CPU, and is as strict as MPS about what may meet in an operation.

It has a random generator of its own, and counts uploads and waits. Torch cannot forget a device, so
this is only for a process of its own.
"""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

from lmp.distributed.strategy import Strategy
from lmp.hardware import devices

aten = torch.ops.aten
generator, traffic = torch.Generator(), Counter()
COPIES = (aten.copy_.default, aten._to_copy.default)
INDEXING = (aten.index.Tensor, aten.index_put_.default, aten._index_put_impl_.default)
ITEMS = (torch.Tensor.__getitem__, torch.Tensor.__setitem__)
WAITS = (aten._local_scalar_dense.default, aten.nonzero.default, aten.masked_select.default)


class Backend(_DummyBackendModule):
    def manual_seed_all(self, seed):
        generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return generator.get_state()

    def set_rng_state(self, state, device=None):
        generator.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


_setup_privateuseone_for_python_backend("standin", Backend())
DEVICE = torch.device("standin", 0)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype == torch.float64:
            raise TypeError("The device has no float64")
        layout = values.shape, values.stride(), values.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=DEVICE)
        tensor.values_ = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), options=None):
        return compute(operation, arguments, options or {})

    def tolist(self):
        return self.cpu().tolist()


def compute(operation, arguments, options):
    tensors = [x for x in tree_leaves((arguments, options)) if isinstance(x, torch.Tensor)]
    here, asked = any(isinstance(x, OnDevice) for x in tensors), options.get("device")
    arrives = asked.type == DEVICE.type if asked else here
    if not (here or arrives):
        return operation(*arguments, **options)
    strangers = [x for x in tensors if not isinstance(x, OnDevice) and x.ndim]
    if operation is aten.copy_.default:
        arrives = isinstance(arguments[0], OnDevice)
    elif strangers and operation not in COPIES + INDEXING:
        raise RuntimeError(f"{operation} has tensors on two devices")
    traffic["uploads"] += bool(strangers and arrives)
    traffic["waits"] += operation in WAITS or not arrives

    inner, named = tree_map_only(OnDevice, lambda x: x.values_, (arguments, options))
    named |= {"device": "cpu"} if asked else {}
    with torch.random.fork_rng(
        [], torch.Tag.nondeterministic_seeded in operation.tags, device_type="cpu"
    ):
        if draws := torch.Tag.nondeterministic_seeded in operation.tags:
            torch.set_rng_state(generator.get_state())
        result = operation(*inner, **named)
        if draws:
            generator.set_state(torch.get_rng_state())
    if not arrives:
        return result.clone() if operation is aten._to_copy.default else result
    result = tree_map_only(torch.Tensor, OnDevice, result)
    if result is None or operation is aten._to_copy.default:
        return result
    return return_and_correct_aliasing(operation, arguments, options, result)


class Operations(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        return compute(operation, arguments, options or {})


class Literals(TorchFunctionMode):
    """These functions move their data to a device without the dispatcher's knowledge."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = dict(options or {})
        if function is torch.Tensor.new_tensor:
            function, (like, *arguments) = torch.tensor, arguments
            options = {"dtype": like.dtype, "device": like.device} | options
        if function in (torch.tensor, torch.as_tensor) and (device := options.pop("device", None)):
            return function(*arguments, **options).to(device)
        if function in ITEMS and isinstance(arguments[0], OnDevice):
            tensor, index, *value = arguments
            parts = index if isinstance(index, tuple) else (index,)
            index = tuple(torch.tensor(x).long() if isinstance(x, list) else x for x in parts)
            arguments = tensor, index, *(torch.as_tensor(x).to(tensor) for x in value)
        return function(*arguments, **options)


@contextmanager
def as_mps():
    """Within this, a run with `train.device=mps` trains on the stand-in."""
    with (
        mock.patch.object(devices, "is_present", lambda name: name in ("cpu", "mps")),
        mock.patch.object(devices, "memory", lambda device: 10**11),
        mock.patch.object(Strategy, "_own_device", lambda self, name: DEVICE),
        torch.autograd.set_multithreading_enabled(False),
        Literals(),
        Operations(),
    ):
        yield
