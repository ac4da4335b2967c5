"""Weight stashing beside the flush, on two stages with two micro-batches."""

from statistics import median

from benchmarks.processes import Lmp
from benchmarks.setting import Setting, row

_TIMED = {"model.layers": 8, "model.width": 256, "model.context": 256, "train.batch_size": 16}
_TIMED |= {"train.micro_batch_size": 8, "train.steps": 14, "train.log_every": 1}
_SCORED = {"model.layers": 2, "model.width": 96, "model.context": 64, "train.batch_size": 16}
_SCORED |= {"train.micro_batch_size": 8, "train.steps": 600}


def measure(setting: Setting) -> None:
    lmp = Lmp(setting.work)

    def train(settings: dict[str, object]) -> None:
        lmp.forget()
        given = (f"--set={key}={value}" for key, value in settings.items())
        data = (
            setting.plays("train"),
            "--valid",
            setting.plays("valid"),
            "--set=tokenizer.kind=char",
        )
        lmp("train-ddp", "--nproc=2", "--strategy=pipeline", *data, "--name=run", *given)

    print("Two pipeline stages and two micro-batches, on the characters of Tiny Shakespeare")
    rates = []
    for stashing in ("false", "true"):
        train(_TIMED | {"train.weight_stashing": stashing, "train.eval_tokens": 256})
        rates.append(median(lmp.metric("train/tokens_per_second")))
    row("Flush", f"{rates[0]:,.0f} tokens/s")
    row("Stashing", f"{rates[1]:,.0f} tokens/s", f"{rates[1] / rates[0]:.2f}×")
    for optimizer in ("muon", "adamw"):
        for stashing in ("false", "true"):
            train(_SCORED | {"train.weight_stashing": stashing, "optim.kind": optimizer})
            row(f"{optimizer}, stashing {stashing}", f"loss {lmp.score()['loss']:.4f}")
