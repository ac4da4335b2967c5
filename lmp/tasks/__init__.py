"""Internal: training objectives. A new one is a file here and a line in this table."""

TASKS = {"causal": "lmp.tasks.causal:CausalTask"}
