"""`llm-server member`."""

from pathlib import Path
from typing import Any

import click

from llm_server.accounts.caller import in_force
from llm_server.commands.common import (
    changing,
    config_option,
    database_of,
    format_option,
    iso,
    settings_of,
    show,
)
from llm_server.commands.tokens import changes_in, erase_member, member_options, warn_of
from llm_server.database import identities
from llm_server.database.keys import MemberChanges
from llm_server.database.members import edit_member, find_member
from llm_server.database.reports import member_report
from llm_server.database.sessions import add_link
from llm_server.errors import SetupError

_COLUMNS = (
    *("id", "name", "state", "tier", "keys", "origin", "joined_at", "last_used", "priority"),
    *("uses", "max_uses", "tokens_today", "daily_tokens", "models", "expires_at", "lent", "credit"),
)


@click.group()
def member() -> None:
    """Manage members, who share one quota between their keys. NAME may also be an id or a key."""


@member.command("list")
@config_option
@format_option
def list_members(config: Path | None, output: str) -> None:
    """List the members with their use and the limits in force, their tier's included."""
    settings, rows = settings_of(config), []
    for found, facts in database_of(config).run(member_report):
        limits = in_force(found, settings)
        times = {"joined_at": iso(found.created_at), "expires_at": iso(found.expires_at)}
        row = (
            limits.describe()
            | facts
            | times
            | {"models": ",".join(limits.models), "credit": facts["credit"]["balance"]}
        )
        rows.append({column: row[column] for column in _COLUMNS})
    show(_COLUMNS, rows, output)


@member.command()
@click.argument("reference", metavar="NAME")
@config_option
@member_options
def edit(reference: str, config: Path | None, **options: Any) -> None:
    """Change a member's name, tier or limits. The value `none` removes a limit."""
    if all(value is None for value in options.values()):
        raise SetupError("Nothing to change. `llm-server member edit --help` lists the options.")
    settings = settings_of(config)
    changes = changes_in(MemberChanges, options, settings)
    with changing(config) as database:
        edited = database.run(edit_member, reference, changes)
        warn_of(changes, database, settings, edited.id)
    click.echo(f"Changed the member {edited.title}.", err=True)


@member.command()
@click.argument("name")
@config_option
def suspend(name: str, config: Path | None) -> None:
    """End all of a member's keys, requests and sign-ins, until they are restored."""
    with changing(config) as database:
        suspended = database.run(edit_member, name, MemberChanges(suspended=True))
    click.echo(f"Suspended the member {suspended.title}.", err=True)


@member.command()
@click.argument("name")
@config_option
def restore(name: str, config: Path | None) -> None:
    """Undo a suspension. Keys that were revoked stay so."""
    with changing(config) as database:
        restored = database.run(edit_member, name, MemberChanges(suspended=False))
    click.echo(f"Restored the member {restored.title}.", err=True)


@member.command()
@click.argument("name")
@config_option
def erase(name: str, config: Path | None) -> None:
    """Remove the text, addresses and headers that are stored of a member. Usage totals stay."""
    erase_member(config, name)


@member.command()
@click.argument("name")
@config_option
def link(name: str, config: Path | None) -> None:
    """Print a link that signs the member in once, so that they can make themselves a key."""
    settings, database = settings_of(config), database_of(config)
    if (found := database.run(find_member, name)).is_suspended:
        raise SetupError(f"The member {found.title} is suspended. Restore them first.")
    click.echo(
        f"{settings.public_url or settings.local_url}/join/as/{database.run(add_link, found.id)}"
    )
    advice = "" if settings.public_url else " Set public_url for a link that works elsewhere."
    click.echo(f"It signs {found.title} in once, within a day.{advice}", err=True)


@member.command()
@click.argument("name")
@config_option
def unlink(name: str, config: Path | None) -> None:
    """Forget the member's Discord or OpenID Connect account, and end their sign-ins."""
    with changing(config) as database:
        unlinked = database.run(identities.unlink, name)
    click.echo(f"Unlinked the account of {unlinked.title}. Their keys stay.", err=True)
