"""Internal: the architectures. They know no files, losses or ranks."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from lmp.config import kinds
from lmp.config.schema import Settings

if TYPE_CHECKING:
    from lmp.models.network import Network

# By architecture, or for an encoder by its task.
NETWORKS = {
    "decoder": "lmp.models.transformer:Transformer",
    "recurrent": "lmp.models.recurrent:RecurrentModel",
    "translator": "lmp.models.encoder_decoder:EncoderDecoder",
    "gnmt": "lmp.models.gnmt:Gnmt",
    "bert": "lmp.models.bert:Bert",
    "electra": "lmp.models.electra:Electra",
    "classify": "lmp.models.fine_tuned:Classifier",
    "tag": "lmp.models.fine_tuned:Tagger",
    "span": "lmp.models.fine_tuned:SpanFinder",
}


def build(settings: Settings, vocab_size: int) -> "Network":
    """The model that `settings` describe, whose parameters have no values yet."""
    task = settings.task.kind
    name = NETWORKS.get(task) or NETWORKS[kinds.architecture(task, settings.model.kind)]
    return resolve_name(name).of(settings, vocab_size)


def outline(settings: Settings, vocab_size: int) -> "Network":
    """The same without any memory, to be asked for its sizes."""
    import torch

    with torch.device("meta"):
        return build(settings, vocab_size)
