"""What a release is asked to store. It leaves out whatever it has no command or setting for."""

from tests.support import TINY
from tests.tasks.support import CASES, FILES, SMALL

STEPS = 10
# A run is told to stop during its first validation, and it has two checkpoints by then.
COMMON = TINY | {
    "train.steps": STEPS,
    "train.eval_every": 6,
    "train.eval_tokens": 32,
    "train.save_every": 4,
    "train.keep": 9,
}
AVERAGED = {"train.average_ratio": 0.7}
INHERITED = dict.fromkeys(["tokenizer.kind", "tokenizer.vocab_size", "model.layers", "model.width"])
LLAMA = {"model.qk_norm": False, "model.tied": True, "model.rope_base": 500.0}
GROUPED = {"model.heads": 4, "model.kv_heads": 2}
COLUMNS = {"data.field": "de", "data.pair_field": "en"}

# The tokenizers that `lmp tokenize` makes, before any run.
TOKENIZERS = {
    "made-bpe": ["--kind", "bpe", "--vocab-size", "330"],
    "made-unigram": ["--kind", "unigram", "--vocab-size", "310", "--set", "tokenizer.nfkc=true"],
    "made-char": ["--kind", "char", "--set", "tokenizer.lowercase=true"],
    "made-whitespace": ["--kind", "whitespace", "--set", "tokenizer.min_count=2"],
}
PREPARE = [
    "prepare",
    "data/books",
    "data/splits",
    "--set=tokenizer.vocab_size=330",
    "--workers",
    "1",
]
# The runs are made in this order. "data" is their DATA, if that is not the usual one of the task.
RUNS = {
    "causal": AVERAGED,
    **CASES,
    "llama": SMALL | LLAMA | GROUPED | {"model.width": 64, "model.head_width": 32},
    "dropout": {"model.dropout": 0.1, "train.patience": 3, "train.mlperf_log": True},
    "unigram": {"tokenizer.kind": "unigram", "tokenizer.vocab_size": 310}
    | {"model.width": 48, "model.heads": 2, "optim.kind": "adamw", "schedule.kind": "cosine"},
    "words": GROUPED
    | {"tokenizer.kind": "whitespace", "tokenizer.line_ends": True, "train.micro_batch_size": 3}
    | {"train.kernels": False, "optim.kind": "sgd", "schedule.kind": "multistep"},
    "separate": CASES["translate"]
    | {"tokenizer.separate": True, "tokenizer.vocab_size": 290, "model.norm_first": False}
    | {"train.batch_size": None, "train.batch_tokens": 48, "task.batching": "tokens"}
    | {"optim.kind": "adam", "schedule.kind": "inverse-sqrt", "schedule.warmup_steps": 4}
    | COLUMNS
    | {"data": ["data/table.csv"]},
    "ready-tokenizer": {"tokenizer.kind": None, "tokenizer.source": "made-bpe"}
    | {"train.recompute": True, "data.document": "line", "data.max_documents": 60},
    "mixed": {"data": ["data/prose.txt", "data/books"], "data.weights": [3.0, 1.0]},
    "imported": INHERITED | {"train.init_from": "./published"},
    "imported-encoder": INHERITED | {"task.kind": "tag", "train.init_from": "./exports/bert.hf"},
    "fine-tuned": INHERITED | {"task.kind": "classify", "train.init_from": "electra:last"},
    "continued": INHERITED | {"train.init_from": "causal:last", "train.keep_optimizer": True},
    "branch": INHERITED | {"train.branch_from": "causal:4", "schedule.kind": "linear"},
    # A new run would read or split the data of these differently.
    "copies": {"data": ["data/copies"]},
    "copies-bert": CASES["bert"] | {"data": ["data/copies"]},
    "copied-pairs": CASES["translate"]
    | {"data": ["data/thrice.de", "data/thrice.en"], "task.batching": "buckets", "task.buckets": 3},
    "splits": {"data": ["data/splits"]},
    "split-tables": CASES["classify"] | {"data": ["data/tables"]},
    "valid-inside": {"data": ["data/books", "--valid", "data/books/1.txt"]},
    "secrets": {"data": ["data/secrets"]},
    "greetings": CASES["chat"] | {"data": ["data/greetings.jsonl"]},
    "prepared": {"data": ["corpus"], "tokenizer.kind": None},
}
# The release 9857f72 has no command for the data of this run.
NEEDS_PREPARE = "prepared"
# These runs need the plug-ins in the release's `examples`.
PLUGIN_RUNS = {
    "own_model": {"model.kind": "example", "model.kernel_size": 3},
    "own_task": {"task.kind": "example", "task.typos": 0.2},
}
SWEEP = ["sweep", "data/copies", "--name", "grid", "--vary", "optim.lr=0.01,0.02", "--jobs", "1"]
BY_RECIPE = ["train", "data/prose.txt", "--recipe", "char-quick", "--steps", "2"]

# For each task, these are the arguments of `lmp eval N` and of `lmp generate N`.
SCORING = {
    "causal": [
        ["--text", "The naïve cat paints seven ships, and forgets them.", "--stride", "5"],
        ["data/choices.jsonl", "--benchmark", "multiple-choice"],
    ],
}
GREEDY = ["--max-tokens", "6", "--temperature", "0"]
FILLING = ["The cat sees [MASK] moon."]
PROMPTS = {
    "causal": ["The cat", *GREEDY],
    "chat": ["drei fünf", *GREEDY],
    "bert": FILLING,
    "electra": FILLING,
    "classify": ["Old Tom counts seven ships!"],
    "tag": ["Bo Lin went to Oslo"],
    "span": ["Who?\tIt rained. Ada left Lima."],
    "translate": ["drei fünf eins", "--max-tokens", "6"],
}


def as_json():
    plugin_runs = {
        name: _run(name, settings, ["--plugin", f"code/examples/{name}.py"])
        for name, settings in PLUGIN_RUNS.items()
    }
    return {
        "tokenizers": TOKENIZERS,
        "prepare": PREPARE,
        "needs_prepare": NEEDS_PREPARE,
        "runs": {name: _run(name, settings) for name, settings in RUNS.items()},
        "plugin_runs": plugin_runs,
        "common": COMMON,
        "sweep": SWEEP,
        "by_recipe": BY_RECIPE,
    }


def _run(name, changes, plugin=()):
    settings = {key: value for key, value in (COMMON | changes).items() if value is not None}
    task = settings.get("task.kind", "causal")
    data = settings.pop("data", [f"data/{file}" for file in FILES.get(task, ["prose.txt"])])
    keys = "train.init_from", "train.branch_from", "tokenizer.source"
    sources = [settings[key] for key in keys if key in settings]
    return {
        "data": data,
        "plugin": list(plugin),
        "settings": settings,
        "parents": [source.partition(":")[0] for source in sources if "/" not in source],
        "eval": [[], *SCORING.get(name, [])],
        "generate": PROMPTS.get(task, PROMPTS["causal"]),
    }
