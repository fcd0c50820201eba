"""`llm-server backup`."""

from pathlib import Path

import click

from llm_server.commands.announcing import announce_change
from llm_server.commands.common import config_option
from llm_server.config.loading import ConfigSource
from llm_server.database.backup import back_up


@click.command()
@click.argument("path", type=click.Path(file_okay=False, path_type=Path))
@config_option
def backup(path: Path, config: Path | None) -> None:
    """Copy the database and the config into the folder PATH. The server may go on running."""
    source = ConfigSource.find(config)
    settings = source.load(content := source.read())
    announce_change(settings, flush=True)  # so that the copy has every request that has ended
    click.echo(back_up(settings, content, path))
