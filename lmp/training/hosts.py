"""What the hosts of a job must have in common. Each reads the text for itself, and nothing else."""

from lmp.config.layers import Layer
from lmp.config.schema import Settings
from lmp.data.datasets import Dataset, open_dataset
from lmp.data.tokenizers import Tokenizer
from lmp.distributed.strategy import Strategy
from lmp.errors import InputError


def own_dataset(settings: Settings, places: Layer, strategy: Strategy) -> Dataset:
    """The leader's text, which this host may have been told to find in other `places`."""
    moved = {key.removeprefix("data."): value for key, value in places.items()}
    data = settings.data.model_copy(update=moved)

    def read() -> Dataset:
        dataset = open_dataset(settings.model_copy(update={"data": data}))
        dataset.fingerprints()
        return dataset

    return strategy.first_on_each_host(read)


def refuse_other_text(dataset: Dataset, strategy: Strategy) -> None:
    (leader, wanted), *others = strategy.by_host(dataset.fingerprints()).items()
    for host, found in others:
        if lines := [
            f"  data.{part}: text_sha256 {short(wanted[part])} -> {short(found[part])}"
            for part in wanted
            if found[part] != wanted[part]
        ]:
            heading = f"The text on {host} differs from that on {leader}:"
            raise InputError("\n".join([heading, *lines, "Copy the same files to every host."]))


def broadcast_tokenizer(tokenizer: Tokenizer | None, strategy: Strategy) -> Tokenizer:
    recipe = (type(tokenizer), tokenizer.settings, tokenizer.model) if tokenizer else None
    kind, settings, model = strategy.broadcast(recipe)  # type: ignore[misc]
    return tokenizer or kind(settings, model)


def short(fingerprints: list[str]) -> str:
    return ", ".join(fingerprint[:12] for fingerprint in fingerprints) or "none"
