"""Write a folder for `ollama create`: a GGUF file, and a Modelfile with the chat template.

Ollama 0.24 runs no Jinja. It guesses one of its own Go templates instead, or uses none.
"""

import json
import re
from pathlib import Path

from lmp.interop import gguf_export
from lmp.interop.chat_template import ChatTemplate, Message
from lmp.interop.format import GgufFormat
from lmp.terminal import log

# Each name in angle brackets stands for some text that the Jinja template writes around the turns.
_TEMPLATE = (
    "{{ if .System }}<system_opening>{{ .System }}<system_closing>{{ else }}<opening>{{ end }}"
    '{{ range $i, $_ := .Messages }}{{ if eq .Role "user" }}{{ .Content }}'
    "{{ if eq (len (slice $.Messages $i)) 1 }}<prompt>{{ else }}<to_reply>{{ end }}"
    '{{ else if eq .Role "assistant" }}{{ .Content }}<to_user>{{ end }}{{ end }}'
)
_SYSTEM, _USER, _REPLY = (Message(role, "QQQ") for role in ("system", "user", "assistant"))


def write_folder(model: GgufFormat, name: str, folder: Path, dtype: str) -> None:
    folder.mkdir()
    gguf_export.write_file(model.for_ollama(), name, folder / "model.gguf", dtype)
    # Ollama's own default penalises repeated tokens, even in greedy decoding.
    lines = ["FROM ./model.gguf", "PARAMETER repeat_penalty 1"]
    if model.chat:
        lines.append(f'TEMPLATE """{go_template(model.chat)}"""')
    (folder / "Modelfile").write_bytes("".join(f"{line}\n" for line in lines).encode())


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
