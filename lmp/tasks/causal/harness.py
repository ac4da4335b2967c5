"""Run lm-evaluation-harness on a model, with lmp's own scoring and decoding."""

import logging
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError
from lm_eval import simple_evaluate
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows

from lmp.data.chat_template import ChatTemplate, Message
from lmp.data.tokenizers.base import Tokenizer
from lmp.decoding import generation
from lmp.decoding.generation import Continuation, Sampler
from lmp.errors import InputError
from lmp.models.base import LanguageModel
from lmp.seeding import derive_seed
from lmp.tasks.causal.benchmarks import Ending, likelihoods
from lmp.terminal import log, progress

_GENERATED_AT_ONCE, _USUAL_NEW_TOKENS = 32, 256


class Harnessed(TemplateLM):
    def __init__(self, model: LanguageModel, tokenizer: Tokenizer, chat: ChatTemplate | None):
        super().__init__()
        self._model, self._chat = model, chat
        self._tokenizer = chat.tokenizer if chat else tokenizer

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.end_id

    @property
    def prefix_token_id(self) -> int:
        return self._tokenizer.start_id

    @property
    def tokenizer_name(self) -> str:
        return self._tokenizer.fingerprint

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        if add_special_tokens is False:
            return self._tokenizer.encode(string)
        if self._chat:
            return self._chat.encode([string])[0].ids.tolist()
        return self._tokenizer.encode_prompt(string)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self._chat.source if self._chat else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Without `add_generation_prompt`, the last turn is a reply that the model is to finish."""
        assert self._chat
        turns = [Message(own["role"], own["content"]) for own in chat_history]
        begun = "" if add_generation_prompt else turns.pop().content
        without_system = (turn for turn in turns if turn.role != "system")
        texts = self._chat.render([(*turns,), (*without_system,)], prompting=True)
        if isinstance(text := texts[isinstance(texts[0], InputError)], InputError):
            raise text
        return text + begun

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        # One token may span the boundary, and leave the ending none of its own.
        endings = [
            Ending(np.array(before + after), len(after) or 1) for _, before, after in requests
        ]
        _say_cut(sum(len(own.ids) - 1 > self._model.context for own in endings), len(endings))
        totals, greedy = likelihoods(self._model, endings)
        return [*zip(totals.tolist(), greedy.tolist(), strict=True)]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        owners, endings = [], []
        for owner, request in enumerate(requests):
            ids, context = self._tokenizer.encode_prompt(request.args[0]), self._model.context
            for inputs, targets in get_rolling_token_windows(ids, self.prefix_token_id, context, 1):
                owners.append(owner)
                endings.append(Ending(np.array(inputs + targets[-1:]), len(targets)))
        return np.bincount(owners, likelihoods(self._model, endings)[0], len(requests)).tolist()

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        texts, groups, done = [], defaultdict[Sampler, list[Continuation]](list), 0
        cut = 0
        for number, (prompt, given) in enumerate(request.args for request in requests):
            options: Any = normalize_gen_kwargs(given, _USUAL_NEW_TOKENS)
            most, context, whole = (
                options["max_gen_toks"],
                self._model.context,
                self.tok_encode(prompt),
            )
            ids = whole[-(context - most if most < context else context) :]
            cut += len(ids) < len(whole)
            stops, seed = [*filter(None, options["until"])], derive_seed(0, "harness", number)
            texts.append(Continuation(self._tokenizer, ids, most, stops, seed))
            temperature = options.get("temperature", 1.0) * options["do_sample"]
            sampler = Sampler(temperature, options.get("top_k") or None, options.get("top_p", 1.0))
            groups[sampler].append(texts[-1])
        _say_cut(cut, len(texts))
        with progress("Generating", len(texts)) as report:
            for sampler, own in groups.items():
                own.sort(key=lambda text: -len(text.history))
                for start in range(0, len(own), _GENERATED_AT_ONCE):
                    batch = own[start : start + _GENERATED_AT_ONCE]
                    generation.extend(self._model, self._tokenizer, batch, sampler)
                    report(done := done + len(batch), f"{done / len(texts):.0%}")
        return [text.text for text in texts]


def _say_cut(count: int, total: int) -> None:
    if count:
        log.warning(f"{count:,} of {total:,} prompts exceed the context, and lose their start.")


def run(model: Harnessed, names: Sequence[str], most: int | None) -> dict[str, Any]:
    """Each name is that of a task or a group of the harness, or the path of its YAML file."""
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    # Finding the harness's own thousands of tasks takes a while.
    manager = TaskManager(include_defaults=not all(Path(name).is_file() for name in names))
    if unknown := [n for n in names if not (Path(n).is_file() or n in manager.all_tasks)]:
        raise InputError(f'The harness has no task "{unknown[0]}". To list them: lm_eval ls tasks')
    is_chat = model.chat_template() is not None
    try:
        with redirect_stdout(sys.stderr):
            found: Any = simple_evaluate(
                model,
                tasks=[*names],
                limit=most,
                task_manager=manager,
                apply_chat_template=is_chat,
                log_samples=False,
                bootstrap_iters=1000,
            )
    except (OSError, ValueError, KeyError, ImportError, TemplateError) as error:
        raise InputError(f"The harness cannot run {', '.join(names)}: {error}") from error
    tasks = {}
    for name, scores in found["results"].items():
        own = {k.removesuffix(",none"): v for k, v in scores.items() if "," in k and v != "N/A"}
        examples = found["n-samples"].get(name, {}).get("effective")
        tasks[name] = own | ({"examples": examples} if examples else {})
    return {"harness": version("lm_eval"), "chat_template": is_chat, "tasks": tasks}
