"""The learning rate as a pure function of how many updates are done."""

import math

from lmp.config.schema import Settings, chosen

# These schedules have no end point that `min_lr` could set.
WITHOUT_MIN_LR = ("constant", "linear", "inverse-sqrt", "multistep")


def learning_rate(settings: Settings, step: int) -> float:
    schedule, peak = settings.schedule, chosen(settings.optim.lr)
    steps, warmup = chosen(settings.train.steps), chosen(schedule.warmup_steps)
    if schedule.kind == "multistep":
        return peak * _multistep(settings, step + 1)
    if step < warmup:
        start = schedule.start_lr or 0.0
        return start + (peak - start) * (step + 1) / (warmup + 1)

    floor, progress = chosen(schedule.min_lr), (step - warmup) / (steps - warmup)
    match schedule.kind:
        case "constant":
            return peak
        case "linear":
            return peak * (1 - progress)
        case "square":
            return max(peak * (1 - progress) ** 2, floor)
        case "cosine":
            return floor + (peak - floor) * (1 + math.cos(math.pi * progress)) / 2
        case "inverse-sqrt":
            return peak * math.sqrt((warmup + 1) / (step + 1))
        case "wsd":
            decay = round(chosen(schedule.decay_ratio) * steps)
            return floor + (peak - floor) * min(1, (steps - step) / max(1, decay))


def _multistep(settings: Settings, update: int) -> float:
    """GNMT's fraction of the peak: an exponential warmup, then cuts at even intervals."""
    schedule, peak = settings.schedule, chosen(settings.optim.lr)
    first_cut, interval = chosen(schedule.decay_start), chosen(schedule.decay_interval)
    warmup = min(chosen(schedule.warmup_steps), first_cut)
    if update <= warmup:
        start = schedule.start_lr / peak if schedule.start_lr else 0.01
        return start ** ((warmup - update) / warmup)
    cuts = 0 if update < first_cut else 1 + (update - first_cut) // interval
    return schedule.decay_factor ** min(schedule.decay_count, cuts)
