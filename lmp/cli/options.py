"""Options that several commands share."""

import click

as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
assignments = click.option(
    "--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Give a setting; repeatable."
)
checkpoint = click.option(
    "--checkpoint", metavar="C", help="last (default), best, average or a step."
)
device = click.option(
    "--device", default="auto", metavar="D", help="auto (default), cpu, mps, cuda or cuda:N."
)
run_name = click.argument("name")
