"""Make one vector of the hidden states of a text."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lmp.kernels.plain import within


def pooled(hidden: Tensor, lengths: Tensor, task: Any) -> Tensor:
    hidden, is_padding = hidden.float(), ~within(lengths, hidden.shape[1])[..., None]
    if task.pooling == "cls":
        vectors = hidden[:, 0]
    elif task.pooling == "max":
        vectors = hidden.masked_fill(is_padding, -torch.inf).amax(1)
    else:
        vectors = hidden.masked_fill(is_padding, 0).sum(1) / lengths[:, None]
    return F.normalize(vectors) if task.normalize else vectors
