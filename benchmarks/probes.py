"""Small jobs that need torch, which the benchmark's own process must not load."""

import json
import sys
import timeit
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import lmp
from benchmarks.setting import documents
from lmp.hardware import devices
from lmp.training import checkpoint

CPU = torch.device("cpu")
_SHAPES = {"llama-3.2-1b": (16, 2048, 8192, 16), "llama-3-8b": (32, 4096, 14336, 4)}
_LLAMA_3_TOKENS = 128_256
_TRANSLATED_LINES = 300


def machine() -> dict[str, Any]:
    return devices.environment(CPU) | {"precision": devices.choose_precision("auto", CPU)}


def matmul(precision: str) -> float:
    """The best FLOP/s of torch's usual product and of oneDNN's, over several sizes."""
    rates = []
    for size in (512, 1024, 2048):
        x = torch.ones(size, size, dtype=devices.DTYPES[precision]).to_mkldnn()
        product = partial(torch.nn.functional.linear, x, x)
        rates.append(2 * size**3 / min(timeit.repeat(product, number=1, repeat=10)))
        rates.append(devices.matmul_rate(CPU, precision, size, 1))
    return max(rates)


def saving(corpus: str) -> float:
    """The share of a default run's loop that is spent on checkpoints."""
    save, seconds = checkpoint.Saver.save, []

    def timed(*arguments: Any, **options: Any) -> None:
        seconds.append(timeit.timeit(partial(save, *arguments, **options), number=1))

    with mock.patch.object(checkpoint.Saver, "save", timed):
        total = lmp.train(corpus)["seconds"]
    assert seconds, "The loop no longer saves through Saver.save."
    return sum(seconds) / total


def lora_step(shape: str, corpus: str) -> str:
    """Take one step at a published model's shape, with random weights. The 8B one has 4 bits."""
    from lmp.config.catalog import draft
    from lmp.distributed.strategy import Strategy
    from lmp.models import lora
    from lmp.planning.autoconfig import resolve
    from lmp.tasks.sizing import DataStats
    from lmp.tasks.spec import open_dataset
    from lmp.training.trainer import Trainer

    layers, width, ffn_width, bits = _SHAPES[shape]
    given = {"data.train": [corpus], "tokenizer.kind": "char", "train.steps": 2}
    given |= {"model.layers": layers, "model.width": width, "model.ffn_width": ffn_width}
    given |= {"model.heads": 32, "model.kv_heads": 8, "model.qk_norm": False}
    given |= {"model.tied": bits == 16, "model.context": 1024, "train.batch_size": 1}
    given |= {"lora.rank": 16, "lora.alpha": 32, "lora.base_bits": bits, "optim.kind": "adamw"}
    settings = draft(given | {"train.recompute": bits == 4})
    dataset = open_dataset(settings)
    tokenizer = dataset.train_tokenizer(settings.tokenizer)
    data = dataset.tokenize(tokenizer)
    tokenizer.token_bytes += [b"?"] * (_LLAMA_3_TOKENS - tokenizer.vocab_size)
    settings = resolve(settings, DataStats.of(data, _LLAMA_3_TOKENS))
    trainer = Trainer(settings, tokenizer, data, Strategy())
    row = torch.randn(2**14).mul(0.02).bfloat16()

    def fetch(name: str, size: tuple[int, ...]) -> torch.Tensor:
        if len(size) == 1 or "lora_" in name:
            return trainer.model.initial_value(name, 0)
        return row[: size[1]].expand(size).contiguous()

    checkpoint.initialise(trainer, lora.quantizing(trainer.model, fetch))
    seconds = timeit.timeit(trainer.update, number=1)
    return f"{bits} bits{', recomputed' * (bits == 4)}, {seconds:.0f} s"


def encode(corpus: str, out: str) -> None:
    ids = lmp.load("run").encode("\n".join(documents(Path(corpus))))
    Path(out).write_text(json.dumps(ids))


def translate(folder: str, *files: str) -> dict[str, Any]:
    """Time beam search, and leave the weights and the text, as words such as t17, for a peer."""
    model, out = lmp.load("run", device="cpu"), Path(folder)
    sources, targets, valid = (Path(file).read_text().splitlines() for file in files)
    valid = valid[:_TRANSLATED_LINES]

    def spelled(ids: list[int]) -> str:
        return " ".join(f"t{token}" for token in ids)

    for name, lines in {
        "train.de": sources,
        "train.en": targets,
        "dev.de": valid,
        "dev.en": valid,
    }.items():
        (out / name).write_text("".join(spelled(model.encode(line)) + "\n" for line in lines))
    torch.save(model._network.state_dict(), out / "weights.pt")
    seconds = min(timeit.repeat(partial(lmp.generate, model, valid), number=1, repeat=2))
    lines = [spelled(result["ids"]) for result in lmp.generate(model, valid)]
    return {"rate": len(valid) / seconds, "lines": lines}


if __name__ == "__main__":
    probes = {"machine": machine, "matmul": matmul, "saving": saving, "encode": encode}
    probes |= {"translate": translate, "lora_step": lora_step}
    print(json.dumps(probes[sys.argv[1]](*sys.argv[2:])))
