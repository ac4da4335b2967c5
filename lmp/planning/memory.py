"""Estimate the memory that training needs, and choose a micro-batch size that fits."""

import math
from functools import partial

import torch

from lmp.distributed.layout import Layout
from lmp.errors import InputError
from lmp.hardware import devices, host
from lmp.models.loss import ACCELERATOR_CHUNK_LOGITS, CPU_CHUNK_LOGITS
from lmp.settings import Settings
from lmp.tasks.sizing import BatchShape
from lmp.tasks.spec import outline
from lmp.terminal import human

_USABLE = 0.85
# A larger micro-batch only pushes the activations out of a CPU's caches.
_CPU_TOKENS = 8192
# A large model, which is what LoRA trains, keeps each core busy with this many.
_TOKENS_PER_CORE = 256
# With this many, a pipeline stage idles for less than a fifth of each step.
_MICRO_BATCHES_PER_STAGE = 4
# A batch from a length bucket may exceed its token budget by this factor.
_OVERSHOOT = 1.5


class TooLarge(InputError):
    """The run would not fit in memory."""


def micro_batch_size(settings: Settings, vocab_size: int, layout: Layout, shape: BatchShape) -> int:
    """Return the micro-batch size, or raise if it cannot fit in memory.

    It is the user's choice, or else the largest even split of this rank's sequences that fits.
    """
    train, device = settings.train, torch.device(settings.train.device)
    sequences = math.ceil(shape.max_sequences / layout.replicas)
    token = activation_bytes(settings, vocab_size)
    fixed, each = state_bytes(settings, vocab_size, layout), shape.max_length * token
    sharing = layout.local_processes if device.type == "cpu" else 1
    available = _USABLE * (layout.gpu.memory if layout.gpu else devices.memory(device)) / sharing
    least = min(sequences, train.micro_batch_size or 1)
    if (
        train.batch_tokens and layout.stages == 1
    ):  # A batch has many sequences only if they are short.
        whole = _OVERSHOOT * train.batch_tokens / layout.replicas
        if fixed + whole * token <= available and (device.type != "cpu" or whole <= _CPU_TOKENS):
            return train.micro_batch_size or sequences
    if fixed + least * each > available:
        remedy = "train.micro_batch_size" if least > 1 else "model.context, or set train.recompute"
        smaller = "model.layers or model.width, or divide the model with train-ddp --strategy fsdp"
        if settings.lora.rank:
            smaller = "lora.base_bits to 4, which needs bitsandbytes, or choose a smaller model"
        raise TooLarge(
            f"Training needs about {human(fixed + least * each, 'B')} of memory "
            f"({human(fixed, 'B')} for the model and optimizer, {human(each, 'B')} for each "
            f"sequence of a micro-batch), and {train.device} has {human(available, 'B')} to use"
            f"{' for each process' * (layout.processes > 1)}. "
            f"Lower {remedy if fixed < available else smaller}."
        )
    if train.micro_batch_size:
        return train.micro_batch_size
    most = int((available - fixed) // each)
    if device.type == "cpu":
        tokens = _CPU_TOKENS
        if settings.lora.rank:
            tokens = min(tokens, _TOKENS_PER_CORE * max(2, host.cores()))
        most = min(most, max(1, tokens // shape.max_length))
    if layout.stages > 1:
        most = min(most, max(1, sequences // (_MICRO_BATCHES_PER_STAGE * layout.stages)))
    return math.ceil(sequences / math.ceil(sequences / most))


def peak_bytes(settings: Settings, vocab_size: int, layout: Layout, shape: BatchShape) -> int:
    """Estimate the most memory that one process's tensors take at once."""
    train = settings.train
    sequences = min(train.micro_batch_size, math.ceil(shape.max_sequences / layout.replicas))
    budget = _OVERSHOOT * (train.batch_tokens or math.inf) / layout.replicas
    activations = min(sequences * shape.max_length, budget) * activation_bytes(settings, vocab_size)
    return state_bytes(settings, vocab_size, layout) + round(activations)


def stored_values(settings: Settings, vocab_size: int) -> int:
    """Count what a checkpoint holds: the trained weights, their moments and their average."""
    model, optim = outline(settings, vocab_size), settings.optim
    trained = partial(model.parameter_count, only_trained=True)
    parameters, tables = trained(), trained("embedding") + trained("head")
    moments = (parameters - tables * bool(optim.sparse_tables)) * (1 if optim.kind == "sgd" else 2)
    if optim.kind == "muon":
        moments -= trained("matrix")
    copies = 1 + bool(settings.train.average_ratio) + settings.train.weight_stashing
    return copies * parameters + moments


def state_bytes(settings: Settings, vocab_size: int, layout: Layout) -> int:
    """Estimate the memory per process that does not grow with the micro-batch.

    It holds the stored and the frozen values, the gradients, the weights' 16-bit copies and the
    logits.
    """
    model, train = outline(settings, vocab_size), settings.train
    parameters, copy = model.parameter_count(), 0 if train.precision == "fp32" else 2
    gradients = (1 + train.weight_stashing) * model.parameter_count(only_trained=True)
    changing = stored_values(settings, vocab_size) + gradients
    size = (4 * changing + model.frozen_bytes()) / layout.shards
    if layout.strategy == "fsdp":
        # The weights outside the blocks stay gathered, with their gradients. Two blocks at a time
        # are gathered, and one's gradient is copied to be reduced.
        blocks = [sum(map(torch.numel, block.parameters())) for block in model.all_blocks()]
        size += (12 + copy) * (parameters - sum(blocks)) + 16 * max(blocks, default=0)
        size += 0 if model.gathers_in_16_bits and not train.kernels else copy * sum(blocks)
    else:
        # In a pipeline, a stage keeps its copies for each micro-batch that is under way.
        size += (2 if layout.shards == 1 else copy) * model.parameter_count(only_trained=True)
    if settings.lora.rank:  # Plain torch widens one frozen matrix at a time.
        size += 4 * max(map(torch.numel, model.parameters())) * (not train.kernels)
    head, on_cpu = vocab_size * model.width, train.device == "cpu"
    return round(size + loss_bytes(head, train.precision, on_cpu, bool(train.compile)))


def loss_bytes(head: int, precision: str, on_cpu: bool, is_compiled: bool) -> int:
    """Estimate the memory for a chunk of logits, and for the gradient of `head` weights."""
    logits = CPU_CHUNK_LOGITS if on_cpu else ACCELERATOR_CHUNK_LOGITS
    if not is_compiled:
        return 12 * logits
    value = 4 if precision == "fp32" else 2
    while_scoring = 2 * value * logits + (4 + value) * head
    # A CPU widens a chunk's gradient before it adds it to the total.
    while_adding_up = value * logits + (4 + 2 * value + 4 * on_cpu) * head
    return max(while_scoring, while_adding_up)


def loss_token_bytes(width: int, precision: str) -> int:
    """Estimate what the loss holds for each token: its hidden state, and the gradient of that."""
    return 2 * width * (4 if precision == "fp32" else 2)


def activation_bytes(settings: Settings, vocab_size: int) -> int:
    """Estimate the bytes per token that the forward pass keeps for the backward pass."""
    model, train = outline(settings, vocab_size), settings.train
    fused = bool(train.kernels or train.compile)
    block = model.block_bytes(4 if train.precision == "fp32" else 2, fused)
    # Torch's fused attention is certain only on a CPU, and on a GPU that has bf16. Otherwise each
    # head may keep its weights over the whole context, in fp32.
    if train.device != "cpu" and (train.device == "mps" or train.precision != "bf16"):
        block += 4 * getattr(settings.model, "heads", 0) * model.context
    kept = 4 * settings.model.width if train.recompute else block
    # Plain torch keeps a sampled softmax's logits, and each sequence has its candidates' rows.
    sampled = (train.candidates or 0) * (16 + 12 * model.width // model.context)
    loss = sampled or loss_token_bytes(model.width, train.precision)
    return len(model.all_blocks()) * kept + 2 * block + loss
