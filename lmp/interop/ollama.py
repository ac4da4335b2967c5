"""Write a folder for `ollama create`: a GGUF file, and a Modelfile with the chat template.

Ollama 0.24 runs no Jinja. It guesses one of its own Go templates instead, or uses none.
From 0.30 on it runs a GGUF file in llama-server, which reads any vocabulary.
"""

import json
import re
import subprocess
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from lmp.data.chat_template import ChatTemplate, Message
from lmp.interop import gguf_export, tokenizer_json
from lmp.interop.decoder import DecoderFormat
from lmp.terminal import log

# Each name in angle brackets stands for some text that the Jinja template writes around the turns.
_TEMPLATE = (
    "{{ if .System }}<system_opening>{{ .System }}<system_closing>{{ else }}<opening>{{ end }}"
    '{{ range $i, $_ := .Messages }}{{ if eq .Role "user" }}{{ .Content }}'
    "{{ if eq (len (slice $.Messages $i)) 1 }}<prompt>{{ else }}<to_reply>{{ end }}"
    '{{ else if eq .Role "assistant" }}{{ .Content }}<to_user>{{ end }}{{ end }}'
)
_SYSTEM, _USER, _REPLY = (Message(role, "QQQ") for role in ("system", "user", "assistant"))


def write_folder(model: DecoderFormat, name: str, folder: Path, dtype: str) -> None:
    folder.mkdir()
    readable = _as_dots1(model) if is_misread(model) else model
    gguf_export.write_file(readable, name, folder / "model.gguf", dtype)
    # Ollama's own default penalises repeated tokens, even in greedy decoding.
    lines = ["FROM ./model.gguf", "PARAMETER repeat_penalty 1"]
    if model.chat:
        lines.append(f'TEMPLATE """{go_template(model.chat)}"""')
    (folder / "Modelfile").write_bytes("".join(f"{line}\n" for line in lines).encode())


def is_misread(model: DecoderFormat) -> bool:
    """Ollama 0.24 reads the vocabulary of any `qwen3` as byte-level BPE, and drops our spaces."""
    has_byte_fallback = tokenizer_json.describe(model.tokenizer)["model"].get("byte_fallback")
    return model.model_type == "qwen3" and bool(has_byte_fallback) and _installed() < (0, 30)


def _installed() -> tuple[int, ...]:
    """Return the version of Ollama on this machine. Without one, any may be used."""
    with suppress(OSError, subprocess.SubprocessError):
        said = subprocess.check_output(["ollama", "--version"], text=True, timeout=20)
        versions = [(int(a), int(b)) for a, b in re.findall(r"version is (\d+)\.(\d+)", said)]
        return min(versions, default=())
    return ()


def _as_dots1(qwen3: DecoderFormat) -> DecoderFormat:
    """Return a Qwen3 as llama.cpp's dots1 without experts, which computes the same.

    Ollama leaves `dots1` to llama.cpp, where that has neither grouped queries nor a tied head.
    """
    old = qwen3.settings.model

    def fetch(name: str, shape: tuple[int, ...]) -> Tensor:
        if not name.endswith(".qkv"):
            return qwen3.fetch("embedding" if name == "head" and old.tied else name, shape)
        counts = old.heads, old.kv_heads, old.kv_heads
        qkv = qwen3.fetch(name, (sum(counts) * old.head_width, old.width))
        parts = qkv.unflatten(0, (-1, old.head_width)).split(counts)
        repeated = [heads.repeat_interleave(old.heads // len(heads), 0) for heads in parts]
        return torch.cat(repeated).flatten(0, 1)

    model = old.model_copy(update={"kv_heads": old.heads, "tied": False})
    dots1 = DecoderFormat(replace(qwen3.settings, model=model), qwen3.tokenizer, fetch)
    dots1.model_type = "dots1"
    return dots1


def go_template(chat: ChatTemplate) -> str:
    """Translate a template, by rendering it and noting what it writes between the turns."""
    turns = _USER, _REPLY, _USER, _REPLY, _USER
    probes = chat.render([turns, (_SYSTEM, *turns), turns[:1]], prompting=True)
    plain, with_system, single = (str(text).split("QQQ") for text in probes)
    (opening, to_reply, to_user, *_), prompt = (*plain, "", ""), plain[-1]
    body = [to_reply, to_user, to_reply, to_user, prompt]
    if [plain[1:], with_system[2:], single] != [body, body, [opening, prompt]]:
        log.warning(
            "This chat template treats some turns in a way of its own, which the Modelfile lacks. "
            "Ollama may reply differently from lmp chat and llama-server."
        )
    start = chat.bos * gguf_export.adds_start(chat.tokenizer, chat)
    system = with_system[:2] if len(with_system) > len(plain) else [opening, "\n\n"]
    texts = {
        "opening": opening.removeprefix(start),
        "system_opening": system[0].removeprefix(start),
        "system_closing": system[1],
        "to_reply": to_reply,
        "to_user": to_user,
        "prompt": prompt,
    }
    # As a Go string, no text can end the template or be taken for an action.
    quoted = {name: json.dumps(text, ensure_ascii=False) for name, text in texts.items()}
    return re.sub(r"<(\w+)>", lambda name: f"{{{{ {quoted[name[1]]} }}}}", _TEMPLATE)
