"""What the host does beside a GPU's steps: building masked batches, and saving checkpoints.

    python -m benchmarks.feeding CORPUS

Neither needs a GPU. The batches are taken as fast as they come, and nothing is trained on them.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.setting import row
from lmp.experiment.checkpoints import Checkpoints
from lmp.hardware import host
from lmp.tools import checks
from lmp.training.batches import BatchLoader
from lmp.training.checkpoint import Saver

SECONDS, SAVES = 5, 4
COMMON = {"data.max_bytes": 10**7, "train.device": "cpu", "train.start_from_counts": False}


def batches(corpus: str, context: int) -> None:
    print(f"BERT's batches of 65,536 tokens, at a context of {context}")
    given = {"task.kind": "bert", "model.context": context, "train.batch_size": 2**16 // context}
    trainer = checks.new_trainer(COMMON | given | {"data.train": [corpus], "train.steps": 100})
    for workers in sorted({0, 1, 2, host.cores()}):
        loader, step, tokens = BatchLoader(trainer.task, trainer.strategy, workers), 2, 0
        loader[0], loader[1]
        began, used = time.perf_counter(), time.process_time()
        while (seconds := time.perf_counter() - began) < SECONDS:
            tokens += loader[step].counts["tokens"]
            step += 1
        used = time.process_time() - used
        loader.close()
        ceiling = [f"the training process could take {tokens / used / 1e6:.0f}M"] * bool(workers)
        row(f"{workers} workers", f"{tokens / seconds / 1e6:.2f}M tokens/s", *ceiling)


def saving(corpus: str, folder: Path) -> None:
    given = {"model.layers": 12, "model.width": 768, "model.context": 8, "train.batch_size": 1}
    given |= {"tokenizer.vocab_size": 8192, "train.steps": 100}
    trainer = checks.new_trainer(COMMON | given | {"data.train": [corpus]})
    print(f"Saving {trainer.model.parameter_count():,} parameters with Muon's state")
    saver = Saver(trainer, Checkpoints(folder))
    for wait in (True, False):
        pauses = []
        for _ in range(SAVES):
            trainer.state.step += 1
            began = time.perf_counter()
            saver.save(wait=wait)
            pauses.append(time.perf_counter() - began)
            saver.close()
        first, usual = pauses[0], statistics.median(pauses[1:])
        # A run saves at each of at most 20 validations, and once more where its decay starts.
        share = f"{(first + 20 * usual) / 600:.2%} of ten minutes with 21 saves"
        label = "Waiting for the disk" if wait else "In the background"
        row(label, f"{first:.2f} s at first", f"then {usual:.2f} s", share)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", help="a file or folder of text, 1 MB or more")
    corpus = parser.parse_args().corpus
    with tempfile.TemporaryDirectory() as work:
        os.environ["LMP_CACHE_DIR"] = work
        for context in (128, 512):
            batches(corpus, context)
        saving(corpus, Path(work, "checkpoints"))


if __name__ == "__main__":
    main()
