"""Training and beam search beside Joey NMT, at one shape and with the same tokens."""

from pathlib import Path
from statistics import median

from benchmarks.processes import Lmp, python
from benchmarks.rates import KEEP_BUFFERS
from benchmarks.setting import Setting, row

_SHAPE = {"model.layers": 3, "model.width": 128, "model.heads": 4, "model.ffn_width": 256}
_SETTINGS = _SHAPE | {"task.kind": "translate", "train.batch_tokens": 2048, "model.dropout": 0.1}
_SETTINGS |= {"train.device": "cpu", "train.precision": "fp32", "train.eval_tokens": 1}
# Long enough for translations of a natural length, which decoding is then timed on.
_SETTINGS |= {"train.epochs": 1, "train.log_every": 10}


def measure(setting: Setting) -> None:
    print("Translation at 3 + 3 layers, width 128, 2,048 tokens a batch, beam 4, fp32")
    lmp, valid = Lmp(setting.work), setting.captions("val")
    flags = [f"--set={key}={value}" for key, value in _SETTINGS.items()]
    run = lmp.train(*setting.captions("train"), *(f"--valid={path}" for path in valid), *flags)
    training = median(lmp.metric("train/tokens_per_second"))
    arguments = lmp.folder, *setting.captions("train"), valid[0]
    ours = python("-m", "benchmarks.probes", "translate", *arguments, env=lmp.env).result
    row(
        "lmp",
        f"{training:,.0f} target tokens/s",
        f"{ours['rate']:.1f} lines/s",
        peak_bytes=run.peak_bytes,
    )
    if setting.joey:
        script, interpreter = Path(__file__).parent / "peers/joey.py", setting.joey / "bin/python"
        peer = python(script, lmp.folder, env=KEEP_BUFFERS, interpreter=interpreter)
        theirs = peer.result
        same = sum(a == b for a, b in zip(ours["lines"], theirs["lines"], strict=True))
        row(
            "Joey NMT",
            f"{theirs['training']:,.0f} target tokens/s (lmp {training / theirs['training']:.2f}×)",
            f"{theirs['rate']:.1f} lines/s (lmp {ours['rate'] / theirs['rate']:.2f}×)",
            f"{same} of {len(ours['lines'])} lines the same",
            peak_bytes=peer.peak_bytes,
        )
