"""nanochat, from a checkout that is only read."""

import importlib
import json
import math
import random
import re
import statistics
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks.processes import Finished, python
from benchmarks.setting import (
    BATCH_SIZE,
    CONTEXT,
    STEPS,
    VOCAB_SIZE,
    WARM_STEPS,
    Setting,
    documents,
)

# It crops each document to one sequence, so it gets the text in shuffled passages that long.
_PASSAGE = re.compile(r".{1,1000}\S*", re.DOTALL)
# A run is sized from a trial of this many steps. A few dozen are no sure guide to its speed.
_TIMED_STEPS = 200


class Nanochat:
    def __init__(self, checkout: Path, setting: Setting) -> None:
        self._checkout, self._valid = checkout, setting.novels("valid")
        self._folder = Path(tempfile.mkdtemp(dir=setting.work))
        self._env = {"NANOCHAT_BASE_DIR": self._folder, "WANDB_MODE": "disabled"}
        if setting.native_bf16:
            self._env["NANOCHAT_DTYPE"] = "bfloat16"
        python("-m", __name__, "write", self._folder, setting.novels("train"), self._valid)
        self.tokenizer_seconds = self._script("tok_train", f"--vocab-size={VOCAB_SIZE}").seconds

    def rate(self, depth: int) -> tuple[Finished, float]:
        """A short run, and its tokens per second."""
        run = self._train(depth, STEPS)
        return run, BATCH_SIZE * CONTEXT / min(_step_seconds(run))

    def train_for(self, depth: int, seconds: float) -> tuple[Finished, float]:
        """A run that takes about that long with its tokenizer, and its bits per byte."""
        trial = self._train(depth, _TIMED_STEPS)
        spare = seconds - self.tokenizer_seconds - trial.seconds
        steps = _TIMED_STEPS + max(0, round(spare / statistics.mean(_step_seconds(trial))))
        run = self._train(depth, steps)
        saved = f"d{depth}", steps, self._valid
        return run, python("-m", __name__, "score", self._checkout, *saved, env=self._env).result

    def _train(self, depth: int, steps: int) -> Finished:
        settings = {"depth": depth, "head-dim": 64, "window-pattern": "L", "max-seq-len": CONTEXT}
        settings |= {"device-batch-size": BATCH_SIZE, "total-batch-size": BATCH_SIZE * CONTEXT}
        settings |= dict.fromkeys(("eval-every", "core-metric-every", "sample-every"), -1)
        settings |= {"num-iterations": steps, "device-type": "cpu"}
        return self._script("base_train", *(f"--{key}={value}" for key, value in settings.items()))

    def _script(self, name: str, *flags: str) -> Finished:
        cold = {"TORCHINDUCTOR_CACHE_DIR": tempfile.mkdtemp(dir=self._folder)}
        return python("-m", f"scripts.{name}", *flags, cwd=self._checkout, env=self._env | cold)


def _step_seconds(run: Finished) -> list[float]:
    return [float(ms) / 1000 for ms in re.findall(r"dt: ([\d.]+)ms", run.output)][WARM_STEPS:]


def _write(folder: str, *parts: str) -> None:
    import pyarrow
    import pyarrow.parquet

    shards = Path(folder, "base_data_climbmix")
    shards.mkdir()
    for index, part in enumerate(parts):
        passages = [found for text in documents(Path(part)) for found in _PASSAGE.findall(text)]
        random.Random(0).shuffle(passages)
        table = pyarrow.table({"text": passages})
        pyarrow.parquet.write_table(table, shards / f"shard_{index:05}.parquet", 1024)


def _score(checkout: str, tag: str, step: str, valid: str) -> float:
    """Every token once, after the start token that it is used to and the token before."""
    import torch
    from torch.nn.functional import pad
    from torch.nn.utils.rnn import pad_sequence

    sys.path.insert(0, checkout)
    load = importlib.import_module("nanochat.checkpoint_manager").load_model
    model, tokenizer, _ = load("base", torch.device("cpu"), "eval", model_tag=tag, step=int(step))
    texts, start = documents(Path(valid)), tokenizer.get_bos_token_id()
    ids = torch.tensor([i for own in tokenizer.encode(texts, prepend=start) for i in own])
    inputs, targets = (
        pad_sequence(list(part.split(CONTEXT - 1)), batch_first=True, padding_value=start)
        for part in (ids[:-1], ids[1:])
    )
    inputs, targets = (pad(rows, (1, 0), value=start) for rows in (inputs, targets))
    targets[targets == start] = -1
    with torch.no_grad():
        batches = zip(inputs.split(4), targets.split(4), strict=True)
        nats = sum(float(model(x, y, loss_reduction="sum")) for x, y in batches)
    return nats / math.log(2) / sum(len(text.encode()) for text in texts)


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        result = {"write": _write, "score": _score}[sys.argv[1]](*sys.argv[2:])
    print(json.dumps(result))
