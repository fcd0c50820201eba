"""`llm-server usage`."""

from pathlib import Path
from typing import Any

import click

from llm_server.commands.common import (
    checked,
    config_option,
    database_of,
    format_option,
    settings_of,
    show,
)
from llm_server.database.members import NO_KEY
from llm_server.database.reports import UsageFilter, report
from llm_server.database.usage import GROUPS

_USUAL_GROUPS = ("key", "model", "day")


@click.command()
@config_option
@click.option(
    "--by",
    type=click.Choice(list(GROUPS)),
    multiple=True,
    help="Repeatable. Default: key, model and day.",
)
@click.option("--days", type=click.IntRange(1, 20000), help="Only so many days (UTC), up to today.")
@click.option("--since", metavar="DATE", help="The first day (UTC), such as 2030-01-31.")
@click.option("--until", metavar="DATE", help="The last day.")
@click.option("--key", help=f"Only this key, or `{NO_KEY}` for callers without one.")
@click.option("--member", help="Only this member, with all their keys.")
@format_option
def usage(
    config: Path | None, by: tuple[str, ...], days: int | None, output: str, **more: Any
) -> None:
    """Show requests and tokens: heaviest first, unless they are by day."""
    wanted = checked(UsageFilter, more | {"days": days, "by": by or _USUAL_GROUPS})
    show(wanted.columns, database_of(config).run(report, wanted, settings_of(config)), output)
