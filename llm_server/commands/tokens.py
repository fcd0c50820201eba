"""`llm-server token` and `llm-server erase`."""

from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar

import click

from llm_server.accounts import erasing
from llm_server.accounts.admin_warnings import leaves_no_admin, warnings_about
from llm_server.accounts.caller import in_force, known_tier
from llm_server.cluster.model_cache import ModelCache
from llm_server.commands.announcing import announce_change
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
from llm_server.config.schema import Settings
from llm_server.database.connection import Database
from llm_server.database.erasure import Subject, member_subject
from llm_server.database.journal import Journal
from llm_server.database.keys import (
    Key,
    KeyChanges,
    MemberChanges,
    edit_key,
    issue_key,
    load_keys,
    model_names,
    rotate_key,
)
from llm_server.database.members import keys_of
from llm_server.database.request_log import insert_rows
from llm_server.database.sessions import may_sign_in
from llm_server.database.usage import Totals, key_totals
from llm_server.errors import SetupError
from llm_server.generation import Json

Changes = TypeVar("Changes", bound=MemberChanges)

_COLUMNS = (
    *("id", "name", "state", "priority", "uses", "max_uses", "tokens_today", "daily_tokens"),
    *("requests_per_minute", "simultaneous", "models", "expires_at", "moderated", "admin"),
    *("tier", "no_log", "user_header", "lender", "lent", "member", "label", "trusted"),
)
_MEMBER_OPTIONS = (
    click.option("--name", help="The member's name, or a further key's label."),
    click.option("--tier", metavar="T", help="Its limits hold wherever the member has none."),
    click.option("--priority", metavar="N", help="Lower goes first. Default: its tier's, or 100."),
    click.option("--max-uses", metavar="N", help="Requests in all."),
    click.option("--daily-tokens", metavar="N", help="Charged tokens a day (UTC)."),
    click.option("--requests-per-minute", "--rpm", metavar="N"),
    click.option("--simultaneous", metavar="N", help="Replaces the limit per address."),
    click.option("--models", metavar="A,B", help="The only models that it may use."),
    click.option("--expires", "expires_at", metavar="WHEN", help="30d, 12h or a date (UTC)."),
    click.option("--moderation/--no-moderation", "moderated", default=None),
    click.option("--no-log/--log", default=None, help="Keep no text or identifying headers."),
    click.option("--lent/--no-lent", default=None, help="The member lets lenders read prompts."),
)
_KEY_OPTIONS = (
    click.option("--label", help="What the key is for."),
    click.option("--user-header", metavar="H", help="Names the user behind a shared key."),
    click.option("--lender/--no-lender", default=None, help="May lend a GPU."),
    click.option("--trusted/--no-trusted", default=None, help="Its GPUs count as our own."),
    click.option("--admin/--no-admin", default=None, help="May sign in at /admin."),
)


def member_options(command: Callable[..., None]) -> Callable[..., None]:
    return reduce(lambda inner, option: option(inner), reversed(_MEMBER_OPTIONS), command)


def _key_options(command: Callable[..., None]) -> Callable[..., None]:
    return member_options(
        reduce(lambda inner, option: option(inner), reversed(_KEY_OPTIONS), command)
    )


@click.group()
def token() -> None:
    """Manage API keys. A change holds on every node when the command returns."""


@token.command()
@config_option
@click.option("--member", metavar="NAME", help="Whose further key it is. Default: a new member's.")
@_key_options
def add(config: Path | None, **options: Any) -> None:
    """Issue a key and print it. It cannot be shown again."""
    settings = settings_of(config)
    changes = changes_in(KeyChanges, options, settings)
    with changing(config) as database:
        warn_of(changes, database, settings)
        secret, key = database.run(issue_key, changes)
        click.echo(secret)
    click.echo(f"Issued the key with id {key.id}, {key.state}, in the {database.name}.", err=True)


@token.command("list")
@config_option
@format_option
def list_keys(config: Path | None, output: str) -> None:
    """List the keys with their use and the limits in force, their tier's included."""
    database = database_of(config)
    totals = database.run(key_totals, of_members=False)
    settings = settings_of(config)
    keys = [in_force(key, settings) for key in database.run(load_keys).values() if key.is_issued]
    show(_COLUMNS, [_row(key, totals.get(key.id, Totals())) for key in keys], output)


@token.command()
@click.argument("key")
@config_option
@_key_options
def edit(key: str, config: Path | None, **options: Any) -> None:
    """Change KEY, given by its id, its name or itself. The value `none` removes a limit.

    The limits of a member's first key are the member's. Those of a further key are its own.
    """
    if all(value is None for value in options.values()):
        raise SetupError("Nothing to change. `llm-server token edit --help` lists the options.")
    settings = settings_of(config)
    changes = changes_in(KeyChanges, options, settings)
    with changing(config) as database:
        edited = database.run(edit_key, key, changes)
        warn_of(changes, database, settings, edited.id)
    whose = f" Its limits are those of the member {edited.title}." * edited.is_first
    click.echo(f"Changed the key with id {edited.id}.{whose}", err=True)


@token.command()
@click.argument("key")
@config_option
def revoke(key: str, config: Path | None) -> None:
    """Revoke KEY, given by its id, its name or itself. Its usage is kept."""
    with changing(config) as database:
        revoked = database.run(edit_key, key, KeyChanges(revoked=True))
    click.echo(f"Revoked the key with id {revoked.id}.", err=True)
    _warn_of_what_remains(database, revoked)


def _warn_of_what_remains(database: Database, ended: Key) -> None:
    keys = database.run(keys_of, ended.member)
    others = sum(key.state == "active" and key.id != ended.id for key in keys)
    ways = [f"still has {others} more"] if others else []
    if database.run(may_sign_in, ended.member):
        ways.append("can still sign in and make keys")
    if ways:
        advice = "`llm-server member suspend` ends them all."
        click.echo(f"Warning: {ended.title} {' and '.join(ways)}. {advice}", err=True)
    if ended.admin and leaves_no_admin(database.run(load_keys).values()):
        click.echo("Warning: no admin key is left. `token add --admin` makes one.", err=True)


@token.command()
@click.argument("key")
@config_option
def restore(key: str, config: Path | None) -> None:
    """Undo the revoking of KEY. If it has leaked, rotate it first."""
    with changing(config) as database:
        restored = database.run(edit_key, key, KeyChanges(revoked=False))
    click.echo(f"Restored the key with id {restored.id}, {restored.state}.", err=True)


@token.command()
@click.argument("key")
@config_option
def rotate(key: str, config: Path | None) -> None:
    """Replace KEY, which was lost or leaked, and print the new one. Its id and history stay."""
    with changing(config) as database:
        secret, rotated = database.run(rotate_key, key)
        click.echo(secret)
    click.echo(f"Rotated the key with id {rotated.id}, {rotated.state}.", err=True)
    _warn_of_what_remains(database, rotated)


@token.command("erase")
@click.argument("key")
@config_option
def erase_key(key: str, config: Path | None) -> None:
    """Remove the text, addresses and headers that are stored of KEY's member. Totals stay."""
    erase_member(config, key)


def erase_member(config: Path | None, reference: str) -> None:
    subject = database_of(config).run(member_subject, reference)
    erase_and_report(config, subject, f"the member with id {subject.name}")


@click.command()
@config_option
@click.option("--address", help="All that came from this address without a key.")
@click.option("--request", "request_id", metavar="ID", help="One request.")
def erase(config: Path | None, address: str | None, request_id: str | None) -> None:
    """Remove stored text, addresses and headers. For a member, use `member erase`."""
    subject = erasing.subject_of(address, request_id)
    erase_and_report(config, subject, f"the {subject.kind} {subject.name}")


def erase_and_report(config: Path | None, subject: Subject, whose: str) -> None:
    settings, database = settings_of(config), database_of(config)

    def empty_journals() -> bool:
        is_confirmed = announce_change(settings, flush=True)
        journal = Journal(settings.data_dir / "journal")
        journal.adopt_orphans()  # of a server that was stopped before it could write them
        for rows in journal.unwritten():
            database.run(insert_rows, rows)
        return is_confirmed

    erased = erasing.erase(database, settings, subject, empty_journals)
    click.echo(f"Erased {erased.rows} row{'s' * (erased.rows != 1)} of {whose}.", err=True)
    if erased.warning:
        raise SetupError(erased.warning)


def changes_in(kind: type[Changes], options: Json, settings: Settings) -> Changes:
    given = {name: value for name, value in options.items() if value is not None}
    values = {
        k: None if v in ("none", "never") and k not in ("name", "label", "member") else v
        for k, v in given.items()
    }
    if "models" in values:
        values["models"] = model_names(values["models"])
    if when := values.get("expires_at"):
        values["expires_at"] = moment("--expires", when)
    changes = checked(kind, values)
    known_tier(changes.tier, settings)
    return changes


def warn_of(
    changes: MemberChanges, database: Database, settings: Settings, edited: str = ""
) -> None:
    served = ModelCache.of(settings.data_dir).content.served
    for warning in warnings_about(
        changes, database.run(load_keys).values(), edited, served, settings
    ):
        click.echo(f"Warning: {warning}", err=True)


def _row(key: Key, totals: Totals) -> Json:
    key = key.at_its_tightest()
    shown = {"models": ",".join(key.models), "expires_at": iso(key.expires_at)}
    row = key.describe() | totals._asdict() | shown
    return {column: row[column] for column in _COLUMNS}
