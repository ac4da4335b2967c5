"""Time to a given quality, from pressing Enter, with every cache cold."""

import click

from benchmarks.peers import nanogpt
from benchmarks.peers.nanochat import Nanochat
from benchmarks.processes import Finished, Lmp, python
from benchmarks.setting import Setting, row, verdict

# These are the speedups that lmp tries for, until three seeds reach nanochat's score.
_SPEEDUPS = (50, 40, 30, 25, 20, 15, 10, 5, 2, 1)


def plays(setting: Setting) -> None:
    print("Characters of tinyshakespeare, against nanoGPT's recipe for a CPU")
    peer = None
    if setting.nanogpt:
        texts = (setting.plays(part).read_text() for part in ("train", "valid"))
        peer, loss = nanogpt.characters(setting.nanogpt, setting.work / "nanogpt-plays", *texts)
        row("nanoGPT", f"{peer.seconds:.1f} s", f"loss {loss:.4f}", peak_bytes=peer.peak_bytes)
    for seed in range(1, 11):
        _characters(setting, "char-quick", seed, 1.88, peer)


def best_plays(setting: Setting) -> None:
    print("Characters of tinyshakespeare, against nanoGPT's published loss on an A100")
    _characters(setting, "char-best", 1, 1.4697, None)


def _characters(
    setting: Setting, recipe: str, seed: int, target: float, peer: Finished | None
) -> None:
    lmp, data = Lmp(setting.work), (setting.plays("train"), "--valid", setting.plays("valid"))
    run = lmp.train(*data, "--recipe", recipe, "--seed", seed)
    loss = lmp.score()["loss"]
    figures = [f"{run.seconds:.1f} s", f"loss {loss:.4f}", verdict(loss, target)]
    figures += [_against(run.seconds, peer.seconds)] if peer else []
    row(f"lmp {recipe}, seed {seed}", *figures, peak_bytes=run.peak_bytes)


def novels(setting: Setting) -> None:
    _against_nanochat(setting, seconds=360, depth=1)  # In that time, depth 2 scores worse.


def novels_for_an_hour(setting: Setting) -> None:
    _against_nanochat(setting, seconds=3600, depth=3)  # docs/performance.md says why.


def _against_nanochat(setting: Setting, seconds: int, depth: int) -> None:
    print(f"Bits per byte on eltec-eng, against {seconds:,} seconds of nanochat at depth {depth}")
    if not setting.nanochat:
        return row("Skipped", "it needs --nanochat")
    nanochat = Nanochat(setting.nanochat, setting)
    run, target = nanochat.train_for(depth, seconds)
    peer_seconds = nanochat.tokenizer_seconds + run.seconds
    row("nanochat", f"{peer_seconds:.0f} s", f"{target:.4f}", peak_bytes=run.peak_bytes)
    data = setting.novels("train"), "--valid", setting.novels("valid")

    def reaches(budget: int, seed: int) -> bool:
        lmp = Lmp(setting.work)
        try:
            run = lmp.train(*data, "--time", f"{budget}s", "--seed", seed)
        except click.ClickException as error:
            if "too short to train in" not in error.message:
                raise
            row(f"lmp --time {budget}s, seed {seed}", "too short")
            return False
        bits = lmp.score()["bits_per_byte"]
        figures = f"{run.seconds:.1f} s", f"{bits:.4f}", verdict(bits, target)
        speed = _against(run.seconds, peer_seconds)
        row(f"lmp --time {budget}s, seed {seed}", *figures, speed, peak_bytes=run.peak_bytes)
        return bits <= target

    for speedup in _SPEEDUPS:
        if all(reaches(int(peer_seconds / speedup), seed) for seed in (1, 2, 3)):
            break
    return None


def saving(setting: Setting) -> None:
    print("Saving, in a run with no options")
    arguments = "-m", "benchmarks.probes", "saving", setting.plays("train")
    row("tinyshakespeare", f"{python(*arguments, env=Lmp(setting.work).env).result:.2%} of the run")


def _against(seconds: float, peer: float) -> str:
    if seconds < peer:
        return f"{peer / seconds:.1f}× as fast"
    return f"{seconds / peer:.2f}× as long"
