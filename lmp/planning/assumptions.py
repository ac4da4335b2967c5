"""Read what `--assume` says of the GPUs and the corpus that a dry run plans for."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from lmp.distributed.layout import Layout, Method
from lmp.errors import InputError
from lmp.hardware.gpus import GPUS

KEYS = ("gpu", "gpus", "corpus")
_GPUS_PER_HOST = 8


@dataclass(frozen=True)
class Assumptions:
    gpu: str | None = None
    gpus: int = 1
    corpus: int | None = None
    """The real training text has this many bytes, and the DATA is a sample of it."""

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Assumptions":
        if unknown := [key for key in given if key not in KEYS]:
            raise InputError(f'--assume takes gpu, gpus and corpus, not "{unknown[0]}".')
        gpu, gpus, corpus = (str(given.get(key, "")).strip().lower() for key in KEYS)
        gpu = gpu.replace(" ", "")
        if gpu not in GPUS and given.keys() & {"gpu", "gpus"}:
            raise InputError(f"--assume needs gpu= with one of: {', '.join(GPUS)}.")
        if "gpus" in given and not re.fullmatch("[1-9][0-9]{0,4}", gpus):
            raise InputError(f'--assume gpus takes a number from 1 to 99999, not "{gpus}".')
        return cls(gpu or None, int(gpus or 1), _bytes(corpus) if "corpus" in given else None)

    def layout(self, method: Method) -> Layout:
        alone = self.gpus == 1
        layout = Layout() if alone else method.layout(self.gpus, min(self.gpus, _GPUS_PER_HOST))
        return replace(layout, gpu=GPUS.get(self.gpu or ""))

    def scale(self, sample_bytes: int) -> float:
        """Return how many times as large as its sample the corpus is."""
        if self.corpus and self.corpus < sample_bytes:
            raise InputError(
                f"--assume corpus is {self.corpus:,} bytes, and its sample has {sample_bytes:,}. "
                "Give the whole corpus's size with its unit, such as 100G."
            )
        return self.corpus / sample_bytes if self.corpus else 1.0


def _bytes(text: str) -> int:
    size = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) *([kmgt]?)(i?)b?", text)
    if not size or not float(size[1]):
        raise InputError(f'--assume corpus takes a size such as 500M or 100G, not "{text}".')
    return math.ceil(float(size[1]) * (1024 if size[3] else 1000) ** " kmgt".index(size[2] or " "))
