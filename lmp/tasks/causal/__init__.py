"""In causal language modelling, a model predicts each next token."""

import math

from lmp.models import DECODERS
from lmp.models.spec import Lazy
from lmp.tasks.causal.sizing import CausalSizing
from lmp.tasks.spec import LOSS, TEXT_SETTINGS, TaskSpec


class CausalSpec(TaskSpec):
    task = Lazy("lmp.tasks.causal.task:CausalTask")
    dataset = Lazy("lmp.data.dataset:TextDataset")
    models, architecture, sizing = DECODERS, "decoder", CausalSizing
    opt_in = (*TEXT_SETTINGS, "train.candidates", "train.start_from_counts")
    metrics = dict.fromkeys(("loss", "perplexity", "bits_per_byte"), LOSS)
    max_stages = math.inf
    running_text = continues_prompts = True
