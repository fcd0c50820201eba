"""`llm-server reload`."""

import os
import signal
import time
from pathlib import Path

import click

from llm_server.commands.common import config_option
from llm_server.config.loading import ConfigSource
from llm_server.errors import SetupError
from llm_server.runtime.handover import outcome_since
from llm_server.runtime.lock import published_pid, running_server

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
