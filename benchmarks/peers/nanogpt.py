"""nanoGPT, from a checkout that is only read."""

import importlib
import json
import pickle
import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np

from benchmarks.processes import Finished, python
from benchmarks.setting import BATCH_SIZE, CONTEXT, HEADS, LAYERS, STEPS, WARM_STEPS, WIDTH

# The settings of its README's recipe for a CPU.
_CPU_RECIPE = {"block_size": 64, "batch_size": 12, "n_layer": 4, "n_head": 4, "n_embd": 128}
_CPU_RECIPE |= {"max_iters": 2000, "lr_decay_iters": 2000, "eval_iters": 20, "dropout": 0.0}


def characters(checkout: Path, folder: Path, train: str, valid: str) -> tuple[Finished, float]:
    """The recipe's run, without preparing its data, and its loss on all of `valid`."""
    number = {character: index for index, character in enumerate(sorted({*train, *valid}))}
    _write(folder, [number[c] for c in train], [number[c] for c in valid], len(number))
    run = _train(checkout, folder, _CPU_RECIPE, "config/train_shakespeare_char.py")
    return run, python("-m", __name__, checkout, folder).result


def rate(
    checkout: Path, folder: Path, ids: Sequence[int], vocab_size: int
) -> tuple[Finished, float]:
    """A short run at the compared shape, and its tokens per second."""
    _write(folder, ids, ids, vocab_size)
    shape = {"n_layer": LAYERS, "n_embd": WIDTH, "n_head": HEADS, "block_size": CONTEXT}
    budget = {"batch_size": BATCH_SIZE, "gradient_accumulation_steps": 1, "max_iters": STEPS}
    run = _train(checkout, folder, shape | budget | {"eval_iters": 1})
    milliseconds = [float(time) for time in re.findall(r"time ([\d.]+)ms", run.output)]
    return run, BATCH_SIZE * CONTEXT * 1000 / min(milliseconds[WARM_STEPS:])


def _write(folder: Path, train: Sequence[int], valid: Sequence[int], vocab_size: int) -> None:
    folder.mkdir()
    np.array(train, np.uint16).tofile(folder / "train.bin")
    np.array(valid, np.uint16).tofile(folder / "val.bin")
    (folder / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": vocab_size}))


def _train(checkout: Path, folder: Path, settings: dict, *config: str) -> Finished:
    always = {"device": "cpu", "compile": False, "log_interval": 1}
    places = {"dataset": folder, "out_dir": folder}
    flags = [f"--{key}={value}" for key, value in (always | places | settings).items()]
    return python("train.py", *config, *flags, cwd=checkout)


def _loss(checkout: str, folder: Path) -> float:
    import torch

    sys.path.insert(0, checkout)
    peer, saved = importlib.import_module("model"), torch.load(folder / "ckpt.pt")
    model = peer.GPT(peer.GPTConfig(**saved["model_args"])).eval().requires_grad_(False)
    model.load_state_dict(saved["model"])
    ids = torch.from_numpy(np.fromfile(folder / "val.bin", np.uint16).astype(np.int64))
    context = saved["model_args"]["block_size"]
    windows = zip(ids[:-1].split(context), ids[1:].split(context), strict=True)
    return sum(float(model(x[None], y[None])[1]) * len(y) for x, y in windows) / (len(ids) - 1)


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        loss = _loss(sys.argv[1], Path(sys.argv[2]))
    print(json.dumps(loss))
