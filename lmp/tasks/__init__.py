"""Internal: this package holds the tasks that a model can be trained on.

To add a task, write a package with a `TaskSpec`, and add a line to this table. Importing this
module, or the package of a task, does not import torch.
"""

from typing import Any

TASKS: dict[str, Any] = {
    "causal": "lmp.tasks.causal:CausalSpec",
    "chat": "lmp.tasks.chat:ChatSpec",
    "preference": "lmp.tasks.preference:PreferenceSpec",
    "bert": "lmp.tasks.masked:BertSpec",
    "electra": "lmp.tasks.masked:ElectraSpec",
    "translate": "lmp.tasks.translate:TranslateSpec",
    "classify": "lmp.tasks.finetune:ClassifySpec",
    "tag": "lmp.tasks.finetune:TagSpec",
    "span": "lmp.tasks.finetune:SpanSpec",
    "embed": "lmp.tasks.embed:EmbedSpec",
}
