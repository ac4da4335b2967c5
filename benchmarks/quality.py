"""Time to a given quality, from pressing Enter, with every cache cold."""

from benchmarks.peers import nanogpt
from benchmarks.peers.nanochat import Nanochat
from benchmarks.processes import Finished, Lmp, python
from benchmarks.setting import Setting, row, verdict

_NANOCHAT_SECONDS, _NANOCHAT_DEPTH = 360, 1  # In that time, a deeper model scores worse.
_BUDGETS = (20, 25, 30, 45, 60, 90, 120, 180, 360)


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
    print("Bits per byte on eltec-eng")
    if not setting.nanochat:
        return row("Skipped", "it needs --nanochat")
    nanochat = Nanochat(setting.nanochat, setting)
    run, target = nanochat.train_for(_NANOCHAT_DEPTH, _NANOCHAT_SECONDS)
    peer_seconds = nanochat.tokenizer_seconds + run.seconds
    row("nanochat", f"{peer_seconds:.0f} s", f"{target:.4f}", peak_bytes=run.peak_bytes)
    data = setting.novels("train"), "--valid", setting.novels("valid")
    for budget in _BUDGETS:
        reached = True
        for seed in (1, 2, 3) if budget < 60 else (1,):
            lmp = Lmp(setting.work)
            run = lmp.train(*data, "--time", f"{budget}s", "--seed", seed)
            bits = lmp.score()["bits_per_byte"]
            figures = f"{run.seconds:.0f} s", f"{bits:.4f}", verdict(bits, target)
            speed = _against(run.seconds, peer_seconds)
            row(f"lmp --time {budget}s, seed {seed}", *figures, speed, peak_bytes=run.peak_bytes)
            if not (reached := bits <= target):
                break
        if reached:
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
