"""`llm-server invite`."""

from pathlib import Path

import click

from llm_server.accounts.caller import known_tier
from llm_server.commands.common import (
    changing,
    checked,
    config_option,
    database_of,
    format_option,
    iso,
    moment,
    settings_of,
    show,
)
from llm_server.database.invites import (
    InviteFields,
    add_invite,
    load_invites,
    revoke_invite,
    suspend_members_of,
)

_COLUMNS = ("id", "state", "tier", "uses", "max_uses", "expires_at")


@click.group()
def invite() -> None:
    """Manage links that give a newcomer a key."""


@invite.command()
@config_option
@click.option("--tier", metavar="T", help="Of the keys that it gives.")
@click.option("--uses", metavar="N", default="1", show_default=True, help="How many may join.")
@click.option(
    "--expires",
    metavar="WHEN",
    default="7d",
    show_default=True,
    help="A span, a date (UTC) or never.",
)
def add(config: Path | None, tier: str | None, uses: str, expires: str) -> None:
    """Print a new code, and its link on stderr. They cannot be shown again."""
    settings = settings_of(config)
    known_tier(tier, settings)
    fields = checked(
        InviteFields, {"tier": tier, "uses": uses, "expires_at": moment("--expires", expires)}
    )
    code, made = database_of(config).run(add_invite, fields)
    click.echo(code)
    click.echo(f"{settings.public_url or settings.local_url}/join/{code}", err=True)
    advice = "" if settings.public_url else " Set public_url for a link that works elsewhere."
    click.echo(f"Made the invite with id {made.id}, {made.state}.{advice}", err=True)


@invite.command("list")
@config_option
@format_option
def list_invites(config: Path | None, output: str) -> None:
    """List the invites with their use."""
    tiers = settings_of(config).tiers
    found = [
        stored.describe(tiers) | {"expires_at": iso(stored.expires_at)}
        for stored in database_of(config).run(load_invites)
    ]
    show(_COLUMNS, [{column: row[column] for column in _COLUMNS} for row in found], output)


@invite.command()
@click.argument("invite")
@config_option
@click.option("--suspend-members", is_flag=True, help="Also suspend all who came through it.")
def revoke(invite: str, config: Path | None, suspend_members: bool) -> None:
    """Revoke INVITE, given by its id, its code or its link."""
    revoked = database_of(config).run(revoke_invite, invite)
    click.echo(f"Revoked the invite with id {revoked.id}.", err=True)
    if suspend_members:
        with changing(config) as database:
            suspended = database.run(suspend_members_of, revoked)
        names = ", ".join(member.title for member in suspended) or "nobody"
        click.echo(f"Suspended its members: {names}.", err=True)
