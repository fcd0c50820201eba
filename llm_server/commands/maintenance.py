"""`llm-server maintenance`."""

from pathlib import Path

import click

from llm_server.commands.common import changing, config_option
from llm_server.database.switches import set_maintenance


@click.group()
def maintenance() -> None:
    """Refuse new requests on every node, but for admins'. Running ones finish."""


@maintenance.command()
@config_option
@click.option("--message", default="", help="What members are told.")
def on(config: Path | None, message: str) -> None:
    """Begin maintenance. It lasts over restarts."""
    with changing(config) as database:
        database.run(set_maintenance, message)
    click.echo("Maintenance is on.", err=True)


@maintenance.command()
@config_option
def off(config: Path | None) -> None:
    """End maintenance."""
    with changing(config) as database:
        database.run(set_maintenance, None)
    click.echo("Maintenance is off.", err=True)
