"""`lmp.load`, and the model that it returns."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lmp import kernels
from lmp.api.arguments import Place, model_source
from lmp.config import layers
from lmp.config.schema import Settings
from lmp.errors import InputError

if TYPE_CHECKING:
    from lmp.interop.stored import StoredModel


class Model:
    """A trained model with its tokenizer. Get one from `load`."""

    def __init__(self, stored: "StoredModel", device: str) -> None:
        import torch

        from lmp.hardware import devices, host

        self._stored = stored
        self._device = torch.device(devices.choose_device(device))
        self._network: Any = stored.build(self._device)
        self._network.kernels = self._device.type == "cpu" and kernels.available()
        host.keep_freed_memory()

    @property
    def step(self) -> int:
        """How many updates these weights have had here; 0 for an imported model."""
        return self._stored.checkpoint.progress.step if self._stored.checkpoint else 0

    def encode(self, text: str) -> list[int]:
        return self._stored.tokenizer.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self._stored.tokenizer.decode(ids)

    @property
    def _task(self) -> str:
        return self._stored.settings.task.kind

    def _refuse(self, **options: Any) -> None:
        """Those of `options` that were given, since they mean nothing to this model."""
        for name, value in options.items():
            if value is not None:
                raise InputError(
                    f"--{name.replace('_', '-')} has no effect on a model of --task {self._task} "
                    f"--model {self._stored.settings.model.kind}. Leave it out."
                )

    def _settings(self, **task: Any) -> Settings:
        """The stored settings, with those of the `task` section that were given."""
        given = {f"task.{key}": value for key, value in task.items()}
        return layers.validate(layers.merge(layers.as_layer(self._stored.settings), given))


def load(source: Place, *, checkpoint: str | int | None = None, device: str = "auto") -> Model:
    """Open a run by its name, the folder of a Hugging Face model, or "hf:ORG/MODEL".

    A run's `checkpoint` is "last" (the default), "best", "average" or a step.
    """
    device = layers.validate({"train.device": device}).train.device
    kernels.start_build()

    from lmp.interop.stored import open_stored

    choice = None if checkpoint is None else str(checkpoint)
    return Model(open_stored(model_source(source), choice), device)
