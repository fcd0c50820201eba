"""`llm-server serve` and `llm-server config`."""

from dataclasses import replace
from pathlib import Path

import click

from llm_server.cluster.model_cache import ModelCache
from llm_server.cluster.names import warnings_about_config
from llm_server.commands.common import config_option
from llm_server.config import reference
from llm_server.config.loading import ConfigSource
from llm_server.runtime import node


@click.command()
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


@click.group("config")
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
    served = ModelCache.of(settings.data_dir).content.served
    for warning in warnings_about_config(settings, served).values():
        click.echo(f"Warning: {warning} That is as the server last saw them.", err=True)
    exists = source.path and source.path.exists()
    click.echo(f"{source.path} {'is valid' if exists else 'does not exist: the defaults apply'}.")


@config_group.command()
def sample() -> None:
    """Print a commented sample config."""
    click.echo(reference.sample_config(), nl=False)
