"""`lmp train-ddp`."""

from functools import partial
from typing import Any

import click

from lmp.cli.train import run_training, train
from lmp.distributed.layout import STRATEGIES, Method, Rank
from lmp.errors import InputError

_POSITIVE = click.IntRange(1, 2**16)
_LAUNCH = {
    "nproc": "processes",
    "nnodes": "hosts",
    "node_rank": "host",
    "rendezvous": "rendezvous",
    "timeout": "timeout",
    "restarts": "restarts",
}


@click.command("train-ddp")
@click.option("--nproc", type=_POSITIVE, metavar="P", help="Processes on this host: one per GPU.")
@click.option(
    "--strategy",
    type=click.Choice(list(STRATEGIES)),
    default="ddp",
    help="Copy the model (default), shard it, or cut it into stages.",
)
@click.option(
    "--stages", type=_POSITIVE, metavar="S", help="Of a pipeline. Default: all processes."
)
@click.option("--nnodes", type=_POSITIVE, metavar="K", help="How many hosts take part.")
@click.option(
    "--node-rank", type=click.IntRange(0), metavar="R", help="This host's number, from 0."
)
@click.option("--rendezvous", metavar="HOST:PORT", help="Where host 0 waits for the others.")
@click.option("--timeout", metavar="60s", help="How long a host may be missing or silent.")
@click.option(
    "--restarts", type=click.IntRange(0), metavar="N", help="Resume this often after a crash."
)
def train_ddp(strategy: str, stages: int | None, **arguments: Any) -> None:
    """Train on several processes or hosts.

    It takes all that train does, and sees the same batches. A run that was stopped under one
    strategy and number of processes goes on under any other. Under torchrun, leave out --nproc.
    """
    from lmp.api import training
    from lmp.distributed.job import Job

    method = Method(strategy, stages)
    given = {flag: value for flag in _LAUNCH if (value := arguments.pop(flag)) is not None}
    if Rank.from_environment():
        if given:
            flags = " and ".join("--" + flag.replace("_", "-") for flag in given)
            raise InputError(f"torchrun has started the processes already. Leave out {flags}.")
        job = None
    elif "nproc" not in given:
        raise InputError("Say how many processes to start on this host, such as --nproc 2.")
    else:
        job = Job.parse(**{_LAUNCH[flag]: value for flag, value in given.items()})
    run_training(partial(training.train_in_parallel, job, method), **arguments)


train_ddp.params += train.params
