"""Time to a given quality, from pressing Enter, with every cache cold."""

from benchmarks.peers import nanogpt
from benchmarks.peers.nanochat import Nanochat
from benchmarks.processes import Lmp, python
from benchmarks.setting import Setting, row

# nanoGPT's published losses, on a CPU and on an A100, and the seeds that each recipe is tried with.
_RECIPES = {"char-quick": (1.88, (1, 2, 3)), "char-best": (1.4697, (1,))}
_NANOCHAT_SECONDS, _NANOCHAT_DEPTHS = 360, (1, 2)
_BUDGETS = (45, 60, 90, 120, 180, 360)


def plays(setting: Setting) -> None:
    print("Characters of tinyshakespeare")
    train, valid, peer = setting.plays("train"), setting.plays("valid"), None
    if setting.nanogpt:
        texts = train.read_text(), valid.read_text()
        peer, loss = nanogpt.characters(setting.nanogpt, setting.work / "nanogpt-plays", *texts)
        row("nanoGPT", f"{peer.seconds:.1f} s", f"loss {loss:.4f}", peak_bytes=peer.peak_bytes)
    for recipe, (target, seeds) in _RECIPES.items():
        for seed in seeds:
            lmp = Lmp(setting.work)
            run = lmp.train(train, "--valid", valid, "--recipe", recipe, "--seed", seed)
            loss = lmp.score()["loss"]
            figures = [f"{run.seconds:.1f} s", f"loss {loss:.4f}", _verdict(loss, target)]
            if peer:
                figures.append(_against(run.seconds, peer.seconds))
            row(f"lmp {recipe}, seed {seed}", *figures, peak_bytes=run.peak_bytes)


def novels(setting: Setting) -> None:
    print("Bits per byte on eltec-eng")
    if not setting.nanochat:
        return row("Skipped", "it needs --nanochat")
    nanochat, results = Nanochat(setting.nanochat, setting), []
    for depth in _NANOCHAT_DEPTHS:
        run, bits = nanochat.train_for(depth, _NANOCHAT_SECONDS)
        results.append((bits, seconds := nanochat.tokenizer_seconds + run.seconds))
        row(
            f"nanochat, depth {depth}", f"{seconds:.0f} s", f"{bits:.4f}", peak_bytes=run.peak_bytes
        )
    target, peer_seconds = min(results)
    data = setting.novels("train"), "--valid", setting.novels("valid")
    for budget in _BUDGETS:
        reached = True
        for seed in (1, 2, 3) if budget < 60 else (1,):
            lmp = Lmp(setting.work)
            run = lmp.train(*data, "--time", f"{budget}s", "--seed", seed)
            bits = lmp.score()["bits_per_byte"]
            figures = f"{run.seconds:.0f} s", f"{bits:.4f}", _verdict(bits, target)
            speed = _against(run.seconds, peer_seconds)
            row(f"lmp --time {budget}s, seed {seed}", *figures, speed, peak_bytes=run.peak_bytes)
            if not (reached := bits <= target):
                break
        if reached:
            break
    return None


def clock(setting: Setting) -> None:
    print("--time: its accuracy, and four times the budget")
    corpora = {
        "English": setting.novels("train"),
        "Chinese": setting.corpora / "multilingual" / "zh.txt",
        "Python": "builtin:python",
    }
    for language, corpus in corpora.items():
        for budget in (45, 180):
            lmp = Lmp(setting.work)
            run = lmp.train(corpus, "--time", f"{budget}s")
            took = f"{run.seconds:.1f} s ({run.seconds / budget - 1:+.0%})"
            row(
                f"{language}, {budget} s", took, f"{lmp.score()['bits_per_byte']:.4f} bits per byte"
            )


def saving(setting: Setting) -> None:
    print("Saving, in a run with no options")
    arguments = "-m", "benchmarks.probes", "saving", setting.plays("train")
    row("tinyshakespeare", f"{python(*arguments, env=Lmp(setting.work).env).result:.2%} of the run")


def _verdict(score: float, target: float) -> str:
    return f"{'reaches' if score <= target else 'MISSES'} {target:.5g}"


def _against(seconds: float, peer: float) -> str:
    if seconds < peer:
        return f"{peer / seconds:.1f}× as fast"
    return f"{seconds / peer:.2f}× as long"
