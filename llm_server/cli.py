"""The `llm-server` command."""

import sys
from dataclasses import replace
from pathlib import Path

import click

from llm_server.commands.blocks import block
from llm_server.commands.common import config_option
from llm_server.commands.invites import invite
from llm_server.commands.maintenance import maintenance
from llm_server.commands.reload import reload
from llm_server.commands.tokens import token
from llm_server.commands.usage import usage
from llm_server.config import reference
from llm_server.config.loading import ConfigSource
from llm_server.database.connection import DatabaseError
from llm_server.errors import ServerError, SetupError
from llm_server.runtime import node


@click.group(
    commands=[block, invite, maintenance, reload, token, usage],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="llm-server", prog_name="llm-server")
def cli() -> None:
    """Share a cluster of GPUs over the KoboldAI, OpenAI, Anthropic and Ollama APIs."""


@cli.command()
@config_option
@click.option("--backend", metavar="URL", multiple=True, help="An engine, instead of the config's.")
@click.option("--model", metavar="NAME", help="Also install and launch an engine for this model.")
@click.option("--host", help="Where to listen. Default: 127.0.0.1.")
@click.option("--port", type=int, help="Default: 5000.")
def serve(
    config: Path | None,
    backend: tuple[str, ...],
    model: str | None,
    host: str | None,
    port: int | None,
) -> None:
    """Run the server."""
    flags = {"cluster": list(backend) or None, "host": host, "port": port}
    given = {name: value for name, value in flags.items() if value is not None}
    node.serve(replace(ConfigSource.find(config), flags=given), model)


@cli.group("config")
def config_group() -> None:
    """Work with the config file."""


@config_group.command()
@config_option
@click.option("--show", is_flag=True, help="Also print the settings as read, without secrets.")
def check(config: Path | None, show: bool) -> None:
    """Name each mistake in the config. Backends are not contacted."""
    source = ConfigSource.find(config)
    settings = source.load()
    if show:
        click.echo(reference.as_read(settings))
    exists = source.path and source.path.exists()
    click.echo(f"{source.path} {'is valid' if exists else 'does not exist: the defaults apply'}.")


@config_group.command()
def sample() -> None:
    """Print a commented sample config."""
    click.echo(reference.sample_config(), nl=False)


def main(arguments: list[str] | None = None) -> None:
    try:
        cli(arguments, prog_name="llm-server")
    except DatabaseError as error:
        sys.exit(f"The database is not available: {error.reason}")
    except (SetupError, ServerError) as error:
        sys.exit(str(error))
