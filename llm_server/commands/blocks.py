"""`llm-server block`."""

import os
import sys
from pathlib import Path

import click

from llm_server.accounts.admin_warnings import danger_of_blocking, doubt_about_block, still_blocked
from llm_server.commands.common import (
    changing,
    config_option,
    database_of,
    format_option,
    iso,
    moment,
    settings_of,
    show,
)
from llm_server.database.blocks import add_block, load_blocks, network_of, new_block, remove_block
from llm_server.errors import SetupError


@click.group()
def block() -> None:
    """Refuse addresses and networks, on every node."""


@block.command()
@click.argument("address")
@config_option
@click.option(
    "--for", "span", metavar="SPAN", default="never", help="Such as 12h or 30d. Default: for good."
)
@click.option(
    "--yes", "--force", "-y", is_flag=True, help="Even if it covers you or a trusted proxy."
)
def add(address: str, config: Path | None, span: str, yes: bool) -> None:
    """Block ADDRESS, or a network such as 203.0.113.0/24, and end its requests."""
    network, end = network_of(address), moment("--for", span)
    own_address = os.environ.get("SSH_CLIENT", "").partition(" ")[0]
    if not yes and (danger := danger_of_blocking(network, own_address, settings_of(config))):
        if not sys.stdin.isatty():
            raise SetupError(f"{danger} To confirm, add --yes.")
        click.confirm(f"{danger} Block it?", abort=True, err=True)
    made = new_block(network, end)
    if not yes and (doubt := doubt_about_block(made, database_of(config).run(load_blocks))):
        click.echo(f"Warning: {doubt}", err=True)
        if sys.stdin.isatty():
            click.confirm("Block it?", abort=True, err=True)
    with changing(config) as database:
        database.run(add_block, made)
    click.echo(f"Blocked {made.describe()['address']}.", err=True)


@block.command("list")
@config_option
@format_option
def list_blocks(config: Path | None, output: str) -> None:
    """List the blocks that are in force. The config's `blocked_addresses` hold as well."""
    rows = [
        stored.describe() | {"ends_at": iso(stored.ends_at), "created_at": iso(stored.created_at)}
        for stored in database_of(config).run(load_blocks)
    ]
    show(("address", "ends_at", "created_at"), rows, output)


@block.command()
@click.argument("address")
@config_option
def remove(address: str, config: Path | None) -> None:
    """Lift the block of ADDRESS."""
    with changing(config) as database:
        database.run(remove_block, address)
        warning = still_blocked(network_of(address), database.run(load_blocks), settings_of(config))
    click.echo(f"Lifted the block. {warning}".strip(), err=True)
