"""Internal: this package holds the architectures. They know nothing of files, tasks or processes.

To add a model, write a `ModelSpec` with its network, and add a line to one of these tables. The
first model of a table is the default of the tasks that use it. Importing this module does not
import torch.
"""

from typing import Any

DECODERS: dict[str, Any] = {
    "transformer": "lmp.models.transformer:TransformerSpec",
    "elman": "lmp.models.rnn:RnnSpec",
    "gru": "lmp.models.rnn:RnnSpec",
    "lstm": "lmp.models.rnn:RnnSpec",
    "lstm-1997": "lmp.models.rnn:BlockLstmSpec",
    "lstm-2000": "lmp.models.rnn:BlockLstmSpec",
    "lstm-2002": "lmp.models.rnn:BlockLstmSpec",
    "hf": "lmp.models.hosted:HostedSpec",
}
ENCODER_DECODERS = {
    "transformer": "lmp.models.seq2seq:Seq2SeqSpec",
    "gnmt": "lmp.models.gnmt:GnmtSpec",
}
