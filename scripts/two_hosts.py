"""Train on two hosts, lose one, and check that the run ends with the weights of an unbroken one.

    sudo python scripts/two_hosts.py           each host in a network namespace (needs iproute2)
    python scripts/two_hosts.py --loopback     both on 127.0.0.1

The hosts share no folder. One is killed, and started again; in namespaces the link is then cut too.
"""

import argparse
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

STEPS = 200
SETTINGS = [
    *("tokenizer.kind=char", "model.layers=2", "model.width=32", "model.context=16"),
    *("model.dropout=0.1", "train.batch_size=5", "train.device=cpu", "train.kernels=false"),
    *("train.precision=fp32", "train.save_every=20", "train.eval_tokens=256", "optim.kind=adamw"),
]
# Each host would take all the cores of the one machine, and their threads would spin.
VARIABLES = {"LMP_EXP_DIR": "exp", "LMP_CACHE_DIR": "cache", "OMP_NUM_THREADS": "1"}
LIMIT_SECONDS = 300


@dataclass(frozen=True)
class Network:
    address: str
    prefixes: tuple[list[str], list[str]] = ([], [])
    """What to put before a command to run it on each host."""


@contextmanager
def loopback() -> Iterator[Network]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    yield Network(f"127.0.0.1:{port}")


@contextmanager
def namespaces() -> Iterator[Network]:
    """Two that are joined to each other, and to nothing else."""
    names = [f"lmp-{os.getpid()}-{host}" for host in (0, 1)]
    with ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for number, name in enumerate(names, 1):
            ip(f"-n {name} address add 10.77.0.{number}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        first, second = (["ip", "netns", "exec", name] for name in names)
        yield Network("10.77.0.1:29500", (first, second))


def ip(words: str, prefix: list[str] | None = None) -> None:
    try:
        subprocess.run([*(prefix or []), "ip", *words.split()], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"{error}\nNamespaces need root and iproute2. Without them, use --loopback.")


class Host:
    def __init__(self, number: int, network: Network, folder: Path, text: str) -> None:
        self.number, self.network, self.folder = number, network, folder
        self.process: subprocess.Popen[bytes] | None = None
        folder.mkdir()
        (folder / "text.txt").write_text(text)

    def start(self, name: str, *options: str) -> None:
        command = [*self.network.prefixes[self.number], sys.executable, "-m", "lmp", "train-ddp"]
        command += ["text.txt", "--name", name, "--steps", str(STEPS), "--nproc=1", "--nnodes=2"]
        command += [f"--node-rank={self.number}", f"--rendezvous={self.network.address}"]
        command += [*options, *(f"--set={setting}" for setting in SETTINGS)]
        with (self.folder / "output").open("w") as output:
            self.process = subprocess.Popen(
                command,
                cwd=self.folder,
                env=os.environ | VARIABLES,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def expect(self, status: int, words: str = "") -> None:
        assert self.process
        if self.process.wait(LIMIT_SECONDS) != status or words not in self.output():
            sys.exit(f"Host {self.number} ended with {self.process.returncode}:\n{self.output()}")
        if words:
            print(f"  host {self.number}:", self.line_with(words))

    def kill(self) -> None:
        if self.process and self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def output(self) -> str:
        return (self.folder / "output").read_text()

    def line_with(self, words: str) -> str:
        return next((line for line in self.output().splitlines() if words in line), "")

    def wait_until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + LIMIT_SECONDS
        while not condition():
            assert self.process
            if self.process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"Host {self.number} did not get far enough:\n{self.output()}")
            time.sleep(0.01)

    def checkpoints(self, name: str) -> list[Path]:
        return sorted((self.folder / "exp" / name / "checkpoints").glob("step-*"))

    def weights(self, name: str) -> bytes:
        return (self.checkpoints(name)[-1] / "model.safetensors").read_bytes()


def kill_and_replace(first: Host, second: Host) -> None:
    print("Killing host 1, while host 0 has --restarts 1")
    first.start("killed", "--restarts=1")
    second.start("killed")
    first.wait_until(lambda: first.checkpoints("killed"))
    second.kill()
    began = time.monotonic()
    first.wait_until(lambda: first.line_with("Lost host 1"))
    print(f"  host 0, after {time.monotonic() - began:.1f} s:", first.line_with("Lost host 1"))
    second.start("killed")
    first.expect(0, "Resuming at step")
    second.expect(0)


def cut_and_mend(first: Host, second: Host) -> None:
    print("Cutting the link, with --timeout 10s")
    for host in (first, second):
        host.start("cut", "--timeout=10s")
    first.wait_until(lambda: first.checkpoints("cut"))
    ip("link set wire down", second.network.prefixes[1])
    began = time.monotonic()
    first.expect(1, "Lost host 1")
    second.expect(1, "Lost host 0")
    print(f"  both had ended after {time.monotonic() - began:.1f} s")
    ip("link set wire up", second.network.prefixes[1])
    for host in (first, second):
        host.start("cut")
    first.expect(0, "Resuming at step")
    second.expect(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--loopback", action="store_true", help="use no network namespaces")
    on_loopback = parser.parse_args().loopback
    text = " ".join(random.Random(0).choices(["one", "two", "three", "four.\n"], k=3000))
    with ExitStack() as stack:
        network = stack.enter_context(loopback() if on_loopback else namespaces())
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        first, second = hosts = [Host(n, network, root / f"host-{n}", text) for n in (0, 1)]
        print("Training without a break")
        for host in hosts:
            stack.callback(host.kill)
            host.start("whole")
        first.expect(0, "Validation loss")
        second.expect(0)

        faults = {"killed": kill_and_replace} | ({} if on_loopback else {"cut": cut_and_mend})
        for name, fault in faults.items():
            fault(first, second)
            if first.weights(name) != first.weights("whole"):
                sys.exit("The resumed run ended with other weights than the unbroken one.")
            print("  ended with the same weights as the unbroken run")


if __name__ == "__main__":
    main()
