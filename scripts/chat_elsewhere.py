"""Check that transformers, llama-server and Ollama hold the same greedy conversation as lmp.

    python -m scripts.chat_elsewhere MODEL [--llama-server PATH] [--ollama PATH]

Each server is started on loopback with a home folder of its own, and stopped afterwards. One that
is neither given nor on the PATH is left out.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

import click

import lmp

TURNS = ("Hi! Do you like music?", "Who is your favorite singer?", "Do you watch football, too?")
MAX_TOKENS = 48

Reply = Callable[[list[dict[str, str]]], str]


def converse(reply: Reply, system: str | None = None) -> list[str]:
    messages = [{"role": "system", "content": system}] if system else []
    for turn in TURNS:
        messages.append({"role": "user", "content": turn})
        messages.append({"role": "assistant", "content": reply([*messages])})
    return [message["content"] for message in messages if message["role"] == "assistant"]


@contextmanager
def in_lmp(source: str) -> Iterator[Reply]:
    model = lmp.load(source, device="cpu")
    yield lambda messages: lmp.chat(model, messages, temperature=0, max_tokens=MAX_TOKENS)["text"]


@contextmanager
def in_transformers(source: str, work: Path) -> Iterator[Reply]:
    from transformers import pipeline

    lmp.export(source, work / "hf", format="hf")
    generator = pipeline("text-generation", str(work / "hf"), device="cpu")

    def reply(messages: list[dict[str, str]]) -> str:
        [result] = generator(messages, do_sample=False, max_new_tokens=MAX_TOKENS)
        return result["generated_text"][-1]["content"]

    yield reply


@contextmanager
def in_llama_server(source: str, work: Path, program: str) -> Iterator[Reply]:
    lmp.export(source, work / "model.gguf", format="gguf")
    port, exact = _free_port(), ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    command = [program, "-m", str(work / "model.gguf"), "--host", "127.0.0.1", "--port", str(port)]
    with _server([*command, *exact, "--offline", "-t", "1", "-c", "512"], port, work, "health"):

        def reply(messages: list[dict[str, str]]) -> str:
            request = {"messages": messages, "temperature": 0, "max_tokens": MAX_TOKENS}
            return _ask(port, "v1/chat/completions", request)["choices"][0]["message"]["content"]

        yield reply


@contextmanager
def in_ollama(source: str, work: Path, program: str) -> Iterator[Reply]:
    lmp.export(source, work / "ollama", format="ollama")
    with _server([program, "serve"], port := _free_port(), work, "api/version") as environment:
        create = [program, "create", "mine", "-f", str(work / "ollama" / "Modelfile")]
        subprocess.run(create, env=environment, capture_output=True, check=True)

        def reply(messages: list[dict[str, str]]) -> str:
            options = {"temperature": 0, "num_predict": MAX_TOKENS, "num_thread": 1}
            request = {"model": "mine", "messages": messages, "stream": False, "options": options}
            return _ask(port, "api/chat", request)["message"]["content"]

        yield reply


@contextmanager
def _server(command: list[str], port: int, home: Path, ready: str) -> Iterator[dict[str, str]]:
    own = {"HOME": str(home), "OLLAMA_MODELS": str(home / "models"), "OLLAMA_NO_CLOUD": "1"}
    environment = os.environ | own | {"OLLAMA_HOST": f"127.0.0.1:{port}"}
    with (log := home / "server.log").open("w") as output:
        server = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
    try:
        for _ in range(600):
            with suppress(OSError):
                _ask(port, ready)
                break
            if server.poll() is not None:
                raise click.ClickException(f"{command[0]} failed:\n{log.read_text()[-2000:]}")
            time.sleep(0.1)
        yield environment
    finally:
        server.terminate()
        server.wait()


def _ask(port: int, path: str, request: Any = None) -> Any:
    data = request and json.dumps(request).encode()
    asked = Request(f"http://127.0.0.1:{port}/{path}", data, {"Content-Type": "application/json"})
    with build_opener(ProxyHandler({})).open(asked, timeout=600) as response:
        return json.load(response)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@click.command(help=__doc__)
@click.argument("model")
@click.option("--system", help="Open the conversation with this system turn.")
@click.option("--llama-server", default=shutil.which("llama-server"))
@click.option("--ollama", default=shutil.which("ollama"))
def main(model: str, system: str | None, llama_server: str | None, ollama: str | None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        tools = {"lmp": in_lmp(model), "transformers": in_transformers(model, Path(folder))}
        if llama_server:
            tools["llama-server"] = in_llama_server(model, Path(folder), llama_server)
        if ollama:
            tools["Ollama"] = in_ollama(model, Path(folder), ollama)
        found = {}
        for name, tool in tools.items():
            with tool as reply:
                found[name] = converse(reply, system)
            same = name != "lmp" and found[name] == found["lmp"]
            print(f"{name}: {'the same' if same else found[name]}", flush=True)
    sys.exit(any(replies != found["lmp"] for replies in found.values()))


if __name__ == "__main__":
    main()
