"""What every part of the benchmark is given, and how it reports."""

import gzip
import json
from dataclasses import dataclass
from pathlib import Path

# The shape at which rates are compared.
LAYERS, WIDTH, HEADS, CONTEXT, BATCH_SIZE, VOCAB_SIZE = 4, 256, 4, 256, 16, 4096
# BERT's sequences have its published length.
MASKED_CONTEXT, MASKED_BATCH_SIZE = 128, 32
# A rate is that of the fastest step, since other work on the host can only slow one down.
STEPS, WARM_STEPS = 15, 3
# Conversations differ in length, so their rate is a mean over more steps.
CHAT_STEPS = 24
LORA_RANK, LORA_CONTEXT, LORA_SEQUENCES, LORA_STEPS = 16, 512, 2, 8


@dataclass(frozen=True)
class Setting:
    corpora: Path
    work: Path
    nanogpt: Path | None
    nanochat: Path | None
    joey: Path | None
    earlier: Path | None
    native_bf16: bool

    def plays(self, part: str) -> Path:
        return self.corpora / "tinyshakespeare" / f"{part}.txt"

    def captions(self, part: str) -> list[Path]:
        return [self.corpora / "multi30k" / f"{part}.{language}" for language in ("de", "en")]

    def novels(self, part: str) -> Path:
        return self.corpora / "eltec-eng" / f"{part}.jsonl.gz"


def documents(path: Path) -> list[str]:
    with gzip.open(path) as lines:
        return [json.loads(line)["text"] for line in lines]


def row(what: str, *figures: str, peak_bytes: int = 0) -> None:
    memory = [f"peak {peak_bytes / 1e6:,.0f} MB"] if peak_bytes else []
    print(f"  {what:<34}", ", ".join([*figures, *memory]), flush=True)


def verdict(score: float, target: float) -> str:
    return f"{'reaches' if score <= target else 'MISSES'} {target:.5g}"
