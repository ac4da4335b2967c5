"""What a release is asked to do. It leaves out a run with a setting that it does not know."""

import json

from tests.support import TINY, prose
from tests.tasks.support import CASES, FILES, SMALL, pairs, write_all

# A run is told to stop during its first validation, and it has three checkpoints by then.
COMMON = TINY | {
    "train.steps": 20,
    "train.eval_every": 12,
    "train.eval_tokens": 32,
    "train.save_every": 8,
    "train.keep": 9,
}
NOISY = {"model.dropout": 0.1, "train.average_ratio": 0.5}
EAGER = {"train.kernels": False}
INHERITED = dict.fromkeys(
    ["tokenizer.kind", "tokenizer.vocab_size", "model.layers", "model.width", "model.dropout"]
)
LLAMA = {"model.qk_norm": False, "model.tied": True, "model.rope_base": 500.0}
GROUPED = {"model.heads": 4, "model.kv_heads": 2}

# The tokenizers that `lmp tokenize` makes, before any run.
TOKENIZERS = {
    "made-bpe": ["--kind", "bpe", "--vocab-size", "330"],
    "made-unigram": ["--kind", "unigram", "--vocab-size", "310", "--set", "tokenizer.nfkc=true"],
    "made-char": ["--kind", "char", "--set", "tokenizer.lowercase=true"],
    "made-whitespace": ["--kind", "whitespace", "--set", "tokenizer.min_count=2"],
}
# The runs are made in this order, and each is exported to exports/<name>.hf if it can be.
RUNS = {
    "causal": {},
    **{case: settings | NOISY for case, settings in CASES.items()},
    "llama": SMALL | LLAMA | GROUPED | {"model.width": 64, "model.head_width": 32},
    "narrow-heads": NOISY
    | {"model.width": 48, "model.heads": 2, "optim.kind": "adamw", "schedule.kind": "cosine"}
    | {"tokenizer.kind": "unigram", "tokenizer.vocab_size": 310},
    "eager": EAGER
    | NOISY
    | GROUPED
    | {"tokenizer.kind": "whitespace", "tokenizer.line_ends": True, "train.micro_batch_size": 3},
    "eager-bert": EAGER | CASES["bert"] | {"optim.kind": "sgd", "schedule.kind": "multistep"},
    "eager-separate": EAGER
    | CASES["translate"]
    | {"tokenizer.separate": True, "tokenizer.vocab_size": 290, "model.norm_first": False}
    | {"train.batch_size": None, "train.batch_tokens": 48, "task.batching": "tokens"}
    | {"optim.kind": "adam", "schedule.kind": "inverse-sqrt", "schedule.warmup_steps": 4},
    "ready-tokenizer": NOISY
    | {"tokenizer.kind": None, "tokenizer.source": "made-bpe", "train.recompute": True},
    "imported": INHERITED | {"train.init_from": "./published"},
    "imported-encoder": INHERITED | {"task.kind": "tag", "train.init_from": "./exports/bert.hf"},
    "fine-tuned": INHERITED | {"task.kind": "classify", "train.init_from": "electra:average"},
    "continued": INHERITED | {"train.init_from": "causal", "train.keep_optimizer": True},
    "branch": INHERITED | {"train.branch_from": "causal:8", "schedule.kind": "linear"},
}

SAMPLING = ["--max-tokens", "24", "--temperature", "0.9", "--top-k", "20", "--top-p", "0.95"]
FILLING = [["The cat sees [MASK] moon."]]
# For each task, these are the arguments of `lmp eval N` and of `lmp generate N`.
SCORING = {
    "causal": [
        ["--text", "The naïve cat paints seven ships, and forgets them.", "--stride", "5"],
        ["data/choices.jsonl", "--benchmark", "multiple-choice"],
    ],
}
PROMPTS = {
    "causal": [
        ["The cat", *SAMPLING, "--samples", "2", "--seed", "3"],
        ["A dog", "--max-tokens", "6", "--beam", "2"],
    ],
    "bert": FILLING,
    "electra": FILLING,
    "classify": [["Old Tom counts seven ships!"]],
    "tag": [["Bo Lin went to Oslo"]],
    "span": [["Who?\tIt rained. Ada left Lima."]],
    "translate": [["drei fünf eins"], ["acht zwei", "--beam", "1", "--max-tokens", "6"]],
}

# Each task and model is offered every choice of every setting, and these values of the settings
# that no run has stored. <run> stands for the name of a run of that task and model.
VALUES = {
    "data.weights": [[2.0]],
    "data.field": ["text"],
    "data.label_field": ["label"],
    "data.encoding": ["utf-8"],
    "data.max_documents": [10_000],
    "data.max_bytes": ["1M"],
    "schedule.warmup_ratio": [0.25],
    "schedule.start_lr": [0.0],
    "train.device": ["auto"],
    "train.patience": [3],
    "train.target": [0.5],
    "train.best_by": [
        *("loss", "perplexity", "bits_per_byte", "mlm_loss", "mlm_accuracy", "rtd_accuracy"),
        *("rtd_auc", "accuracy", "macro_f1", "mcc", "f1", "precision", "recall", "exact_match"),
        *("bleu", "chrf", "wer"),
    ],
}
# These need each other, or would clash with the rest, so each line is offered by itself.
TABLE = {"data.train": ["data/table.csv"], "data.field": "de", "data.pair_field": "en"}
BUCKETS = {"task.batching": "buckets", "task.buckets": 3}
COMBINATIONS = [
    TABLE,
    TABLE | {"data.label_field": "label", "task.paired": True},
    {"tokenizer.kind": "whitespace", "tokenizer.line_ends": True, "train.batch_tokens": 64},
    {"tokenizer.source": "<run>", "train.epochs": 2.0, "schedule.warmup_epochs": 0.5},
    {"train.init_from": "<run>", "train.keep_optimizer": True, "train.tokens": "4k"},
    {"train.branch_from": "<run>:8"},
    {"train.batch_tokens": 64, "task.batching": "tokens"},
    *(BUCKETS | {"task.bucket_widths": kind} for kind in ("constant", "linear", "exponential")),
]
# These commands are given no name, and must come to the same one. The runs' names have digests.
UNNAMED = [
    ["data/prose.txt"],
    ["data/prose.txt", "--recipe", "char-quick", "--seed", "3", "--set", "train.log_every=7"],
    ["data/prose.txt", "--tokens", "20k", "--set", "optim.lr=0.01"],
    ["data/pairs.de", "data/pairs.en", "--task", "translate", "--epochs", "1.5"],
]


def prepare(folder):
    """Write the data and a published model, and return the plan with paths relative to `folder`."""
    # This imports transformers, which only the worker that makes the record should wait for.
    from tests.interop.support import byte_level_tokenizer, publish

    (folder / "data").mkdir()
    write_all(folder / "data")
    questions = [
        {"context": prose(1, n), "choices": ["My aunt", "moon the"], "answer": n % 2, "group": "a"}
        for n in range(3)
    ]
    (folder / "data/choices.jsonl").write_text("\n".join(map(json.dumps, questions)))
    rows = [f"{de},{en},{('calm', 'loud')[len(de) % 2]}\n" for de, en in pairs(200)]
    (folder / "data/table.csv").write_text("de,en,label\n" + "".join(rows), encoding="utf-8")
    publish(folder / "published", "llama", byte_level_tokenizer())
    return {
        "tokenizers": TOKENIZERS,
        "runs": {name: _run(own) for name, own in RUNS.items()},
        "values": VALUES,
        "combinations": COMBINATIONS,
        "unnamed": UNNAMED,
        "by_recipe": ["data/prose.txt", "--recipe", "char-quick", "--steps", "3"],
    }


def _run(own):
    settings = {key: value for key, value in (COMMON | own).items() if value is not None}
    task = settings.get("task.kind", "causal")
    sources = [own.get(key) for key in ("train.init_from", "train.branch_from", "tokenizer.source")]
    averaged = [["--checkpoint", "average"]] * ("train.average_ratio" in own)
    return {
        "data": [f"data/{file}" for file in FILES.get(task, ["prose.txt"])],
        "settings": settings,
        "parents": [source.partition(":")[0] for source in sources if source and "/" not in source],
        "eval": [[], *averaged, *SCORING.get(task, [])],
        "generate": PROMPTS.get(task, [["The cat"]]),
    }
