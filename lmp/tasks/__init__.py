"""Internal: what a model can be trained to do.

A new task is a package with a `TaskSpec`, and one line in this table. Importing this module, or
the package of a task, imports no torch.
"""

TASKS = {
    "causal": "lmp.tasks.causal:CausalSpec",
    "bert": "lmp.tasks.masked:BertSpec",
    "electra": "lmp.tasks.masked:ElectraSpec",
    "translate": "lmp.tasks.translate:TranslateSpec",
    "classify": "lmp.tasks.finetune:ClassifySpec",
    "tag": "lmp.tasks.finetune:TagSpec",
    "span": "lmp.tasks.finetune:SpanSpec",
}
