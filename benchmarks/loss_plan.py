"""What the compiled loss would take on a GPU, by the plan of Inductor's scheduler for Triton.

    python -m benchmarks.loss_plan

It needs no GPU. A chunk takes what the scheduler plans, and the loop around it runs on tensors
that have sizes and no values.
"""

from contextlib import suppress
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch._inductor import config, memory
from torch._inductor.virtualized import V
from torch.distributed._tools.mem_tracker import MemTracker

from benchmarks.setting import row
from lmp.kernels.plain import Ops
from lmp.models import loss
from lmp.planning.memory import loss_bytes, loss_token_bytes

# Each is a number of tokens, a vocabulary and a width.
SHAPES = (131_072, 50_304, 768), (65_536, 32_768, 512), (32_768, 151_936, 896)


class Plan(NamedTuple):
    peak_bytes: int
    moved_bytes: int
    fallbacks: list[str]
    """These are the operations, other than products, that Inductor leaves to torch."""


class _Planned(BaseException):
    """This ends a compilation before any code is written."""


def chunk_plan(rows: int, vocab: int, width: int) -> Plan:
    plans = []

    def record(nodes: list[Any]) -> None:
        graph, scheduler = V.graph, V.graph.scheduler
        buffers = scheduler.name_to_buf, scheduler.name_to_fused_node
        ends = set(graph.graph_inputs), set(graph.get_output_names())
        peak = memory.prepare_planning_info(nodes, *buffers, *ends)[0]
        moved = sum(node.get_read_write_buffers_sizes() for node in nodes)
        called = [node.node.get_kernel_name() for node in nodes if node.is_extern()]
        plans.append(Plan(peak, moved, [name for name in called if not name.endswith(".mm")]))
        raise _Planned

    hidden, weight = (torch.empty(count, width, dtype=torch.bfloat16) for count in (rows, vocab))
    options = {"cpu_backend": "triton", "fx_graph_cache": False, "_post_fusion_custom_pass": record}
    torch.compiler.reset()
    with config.patch(options), suppress(_Planned):
        torch.compile(loss._chunk)(hidden, weight, torch.arange(rows), vocab)
    return plans[0]


def peak_bytes(tokens: int, vocab: int, width: int, chunk: Plan) -> int:
    """Follow the loss and its backward pass, without the hidden states and the head themselves."""

    def as_planned(hidden: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        hidden.new_empty(chunk.peak_bytes, dtype=torch.uint8)
        return hidden.new_empty(len(hidden), dtype=torch.float32), hidden.new_empty(
            len(hidden), vocab
        )

    with torch.device("meta"):
        hidden, weight = (torch.empty(rows, width, requires_grad=True) for rows in (tokens, vocab))
        targets = torch.arange(tokens)
    ops = mock.Mock(Ops, head=lambda head, size: loss._CompiledHead(head, size, torch.bfloat16))
    with mock.patch.object(loss, "_compiled_chunk", lambda: as_planned), MemTracker() as tracker:
        tracker.track_external(hidden, weight)
        loss.summed_loss(ops, hidden, weight, targets, vocab).backward()
    (peak,) = tracker.get_tracker_snapshot("peak").values()
    return peak["Total"] - hidden.nbytes - weight.nbytes


def estimate(tokens: int, vocab: int, width: int) -> int:
    fixed = loss_bytes(vocab * width, "bf16", on_cpu=False, is_compiled=True)
    return fixed + tokens * loss_token_bytes(width, "bf16")


def main() -> None:
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    for tokens, vocab, width in SHAPES:
        rows = loss.ACCELERATOR_CHUNK_LOGITS // vocab
        chunk = chunk_plan(rows, vocab, width)
        planned = peak_bytes(tokens, vocab, width, chunk)
        row(
            f"{tokens:,} × {vocab:,} × {width}",
            f"estimate {estimate(tokens, vocab, width) / 1e6:,.0f} MB",
            f"{chunk.moved_bytes / rows / vocab:.1f} bytes moved for each logit",
            f"fallbacks: {', '.join(chunk.fallbacks) or 'none'}",
            peak_bytes=planned,
        )


if __name__ == "__main__":
    main()
