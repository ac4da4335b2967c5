"""Make up a little data for each built-in task, so that `lmp doctor` needs no files."""

import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

_WHO = ["Ada", "Bo", "Chen", "Dara", "Emil", "Femi"]
_DOES = ["sees", "paints", "follows", "forgets", "counts", "admires"]
_WHAT = ["ships", "doors", "letters", "stars", "gardens", "bridges"]

# Each of these turns a sentence's three words into a row of a table.
ROWS: dict[str, Callable[[list[str]], dict[str, Any]]] = {
    **dict.fromkeys(
        ("causal", "bert", "electra"), lambda words: {"text": f"{' '.join(words)}. " * 12}
    ),
    "chat": lambda words: {"prompt": f"Who {words[1]}?", "completion": " ".join(words)},
    "preference": lambda words: {"prompt": " ".join(words), "chosen": words[0], "rejected": "No."},
    "embed": lambda words: {"query": " ".join(words), "positive": " ".join(words[::-1]) + "."},
    "translate": lambda words: {"source": " ".join(words), "target": " ".join(words[::-1])},
    "classify": lambda words: {"text": " ".join(words), "label": words[1]},
    "tag": lambda words: {"tokens": words, "ner_tags": ["B-PER", "O", "O"]},
    "span": lambda words: {"context": " ".join(words), "question": "Who?", "answers": words[0]},
}


def write_sample(task: str, folder: Path) -> Path:
    choose, path = random.Random(0).choice, folder / f"{task}.jsonl"
    rows = (ROWS[task]([choose(_WHO), choose(_DOES), choose(_WHAT)]) for _ in range(300))
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8")
    return path
