"""The commands that run the server: `serve`, `reload`, `maintenance` and `config`."""

import os
import signal
import time
from dataclasses import replace
from pathlib import Path

import click

from llm_server.cluster.model_cache import ModelCache
from llm_server.cluster.names import warnings_about_config
from llm_server.commands.common import changing, config_option
from llm_server.config import reference
from llm_server.config.loading import ConfigSource
from llm_server.database.switches import set_maintenance
from llm_server.errors import SetupError
from llm_server.runtime import node
from llm_server.runtime.handover import outcome_since
from llm_server.runtime.lock import published_pid, running_server


@click.command()
@config_option
@click.option("--backend", metavar="URL", multiple=True, help="An engine, instead of the config's.")
@click.option("--model", metavar="NAME", help="Also install and launch an engine for this model.")
@click.option("--host", help="Where to listen. Default: 127.0.0.1.")
@click.option("--port", type=int, help="Default: 5000.")
@click.argument("engine_flags", nargs=-1, metavar="[-- FLAGS]")
def serve(
    engine_flags: tuple[str, ...],
    config: Path | None,
    backend: tuple[str, ...],
    model: str | None,
    host: str | None,
    port: int | None,
) -> None:
    """Run the server. FLAGS go to the engine that --model launches, and replace ours."""
    if engine_flags and not model:
        raise SetupError(f"{engine_flags[0]} would go to the engine, but there is no --model.")
    flags = {"cluster": list(backend) or None, "host": host, "port": port}
    given = {name: value for name, value in flags.items() if value is not None}
    node.serve(replace(ConfigSource.find(config), flags=given), model, engine_flags)


_TIMEOUT_SECONDS = 150


@click.command()
@config_option
def reload(config: Path | None) -> None:
    """Put the installed code and the config into service, with no request refused or cut."""
    folder = ConfigSource.find(config).load().data_dir
    if not running_server(folder):
        raise SetupError(f"No server is running with the data_dir {folder}.")
    if not (pid := published_pid(folder)):
        raise SetupError("The server is still starting, or its release has no reload: restart it.")
    asked_at = time.time()
    try:
        os.kill(pid, signal.SIGHUP)
    except OSError as error:
        raise SetupError(f"Cannot signal the server's process {pid}: {error.strerror}.") from None
    while (outcome := outcome_since(folder, asked_at)) is None:
        if not running_server(folder) or time.time() > asked_at + _TIMEOUT_SECONDS:
            raise SetupError("The server has not answered. See its log.")
        time.sleep(0.05)
    if problem := outcome.problem:
        raise SetupError(f"Nothing was changed, and the server goes on as it was.\n{problem}")
    for warning in outcome.warnings:
        click.echo(f"Warning: {warning}", err=True)
    click.echo("Reloaded. The old processes finish the requests that they have.", err=True)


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
