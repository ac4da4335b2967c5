"""How many rows fit in memory at once, from an estimate, so that nothing has to crash first."""

import math

import torch

from lmp import models
from lmp.config.schema import Settings, chosen
from lmp.distributed.layout import Layout
from lmp.errors import InputError
from lmp.hardware import devices
from lmp.models import head
from lmp.terminal import human
from lmp.training.sizing.base import Load

_USABLE = 0.85
# More at once only pushes the activations out of a CPU's caches.
_CPU_TOKENS = 8192
# With so many, a stage idles for less than a fifth of each step.
_MICRO_BATCHES_PER_STAGE = 4


def micro_batch_size(settings: Settings, vocab_size: int, layout: Layout, load: Load) -> int:
    """The user's choice if it fits, else the largest even split of this rank's rows that does."""
    train, device = settings.train, torch.device(settings.train.device)
    rows, token = math.ceil(load.rows / layout.replicas), activation_bytes(settings, vocab_size)
    fixed, each = state_bytes(settings, vocab_size, layout), load.row_tokens * token
    sharing = layout.local_processes if device.type == "cpu" else 1
    available = _USABLE * devices.memory(device) / sharing
    least = min(rows, train.micro_batch_size or 1)
    if train.batch_tokens and layout.stages == 1:
        # A batch has many rows only if they are short. A bucket's may go over its budget.
        whole = 1.5 * train.batch_tokens / layout.replicas
        if fixed + whole * token <= available and (device.type != "cpu" or whole <= _CPU_TOKENS):
            return train.micro_batch_size or rows
    if fixed + least * each > available:
        remedy = "train.micro_batch_size" if least > 1 else "model.context, or set train.recompute"
        smaller = "model.layers or model.width, or divide the model with train-ddp --strategy fsdp"
        raise InputError(
            f"Training needs about {human(fixed + least * each, 'B')} of memory "
            f"({human(fixed, 'B')} for the model and optimizer, {human(each, 'B')} for each row "
            f"at once), and {train.device} has {human(available, 'B')} to use"
            f"{' for each process' * (layout.processes > 1)}. "
            f"Lower {remedy if fixed < available else smaller}."
        )
    if train.micro_batch_size:
        return train.micro_batch_size
    most = int((available - fixed) // each)
    if device.type == "cpu":
        most = min(most, max(1, _CPU_TOKENS // load.row_tokens))
    if layout.stages > 1:
        most = min(most, max(1, rows // (_MICRO_BATCHES_PER_STAGE * layout.stages)))
    return math.ceil(rows / math.ceil(rows / most))


def state_bytes(settings: Settings, vocab_size: int, layout: Layout) -> int:
    """Weights, gradients, their 16-bit copies, the optimizer's state, the average and logits."""
    network = models.outline(settings, vocab_size)
    parameters = network.weight_count()
    moments = parameters * (1 if settings.optim.kind == "sgd" else 2)
    if settings.optim.kind == "muon":
        moments -= network.weight_count("matrix")
    divided = (2.5 + bool(settings.train.average_ratio)) * parameters + moments
    # Under FSDP, whole gradients gather until the last micro-batch.
    whole = parameters if layout.strategy == "fsdp" and layout.shards > 1 else 0
    if layout.shards > 1 and settings.train.precision != "fp32":
        # Autocast's copies wait for the backward pass: under FSDP those of every block, and in a
        # pipeline a stage's own for each micro-batch that is under way.
        whole += parameters // 2
    on_cpu = settings.train.device == "cpu"
    logits = head.CPU_CHUNK_LOGITS if on_cpu else head.ACCELERATOR_CHUNK_LOGITS
    return round(4 * (divided / layout.shards + whole + 3 * logits))


def activation_bytes(settings: Settings, vocab_size: int) -> int:
    """What one token's forward pass keeps for its backward pass."""
    network, train = models.outline(settings, vocab_size), settings.train
    fused = bool(train.kernels or train.compile)
    block = network.block_bytes(4 if train.precision == "fp32" else 2, fused)
    kept = 4 * chosen(settings.model.width) if train.recompute else block
    return len(network.units) * kept + 2 * block
