"""Try a run again with other settings if it runs out of memory, or cannot be compiled."""

import gc
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from lmp.errors import Retry, RunError
from lmp.planning import Request
from lmp.terminal import log

if TYPE_CHECKING:
    from lmp.distributed.strategy import Strategy

Value = TypeVar("Value")
_COMPILER = ("torch._dynamo", "torch._inductor", "triton")
# Most allocators raise a plain RuntimeError. The last three are Windows', cuBLAS's and MPS's words.
_NO_MEMORY = re.compile(
    "out of memory|allocate memory|not enough memory|_ALLOC(ATION)?_FAILED|Invalid buffer size"
)


def retrying(work: Callable[[Request], Value], request: Request) -> Value:
    """Call `work`, and again after each `Retry`. It resumes from the run's last checkpoint."""
    while True:
        try:
            return work(request)
        except Retry as retry:
            log.warning(f"{retry} Trying that now.")
            request = replace(request, given=request.given | retry.changes)
        gc.collect()  # The failed attempt's tensors may be held by cycles.


@contextmanager
def proposing_retries(strategy: "Strategy") -> Iterator[None]:
    """Turn these failures into a `Retry`. The estimate can be wrong, and others use memory too."""
    try:
        yield
    except Exception as error:
        train, text = strategy.settings, str(error)
        exhausted = isinstance(error, RuntimeError) and _NO_MEMORY.search(text)
        if exhausted or isinstance(error, MemoryError):
            ran_out = "The memory ran out."
            if train and train.micro_batch_size > 1:
                raise _retry(ran_out, "micro_batch_size", train.micro_batch_size // 2) from error
            if train and not train.recompute:
                raise _retry(ran_out, "recompute", True) from error
            raise RunError(
                f"{ran_out} Close other programs, choose a smaller model or context, or divide "
                "the model with train-ddp --strategy fsdp."
            ) from error
        if train and train.compile and type(error).__module__.startswith(_COMPILER):
            cause = " ".join(text.strip().partition("\n\n")[0].split())[:300].rstrip(".")
            raise _retry(f"The model could not be compiled: {cause}.", "compile", False) from error
        raise


def _retry(cause: str, name: str, value: int | bool) -> Retry:
    advice = f"The run can go on with --set train.{name}={str(value).lower()}."
    return Retry(f"{cause} {advice}", {f"train.{name}": value})
