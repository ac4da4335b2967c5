"""Internal: training objectives. A new one is a file here and a line in this table."""

TASKS = {
    "causal": "lmp.tasks.causal:CausalTask",
    "bert": "lmp.tasks.bert:BertTask",
    "electra": "lmp.tasks.electra:ElectraTask",
    "classify": "lmp.tasks.fine_tuning:ClassifyTask",
    "tag": "lmp.tasks.fine_tuning:TagTask",
    "span": "lmp.tasks.fine_tuning:SpanTask",
    "translate": "lmp.tasks.translate:TranslateTask",
}
