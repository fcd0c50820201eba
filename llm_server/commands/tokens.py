"""`llm-server token`."""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import click
from pydantic import ValidationError

from llm_server.commands.common import changing, config_option, database_of, format_option, show
from llm_server.database.keys import Key, KeyChanges, edit_key, issue_key, load_keys
from llm_server.database.usage import Totals, key_totals
from llm_server.errors import SetupError
from llm_server.generation import Json

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_COLUMNS = (
    *("id", "name", "state", "priority", "uses", "max_uses", "tokens_today", "daily_tokens"),
    *("requests_per_minute", "simultaneous", "models", "expires_at", "moderated", "admin"),
)
_OPTIONS = (
    click.option("--name", help="For you to know it by."),
    click.option(
        "--priority", type=int, help="Lower goes first. 100 for a new key; 9999 is no key."
    ),
    click.option("--max-uses", metavar="N", help="Requests in all."),
    click.option("--daily-tokens", metavar="N", help="Prompt and reply tokens a day (UTC)."),
    click.option("--requests-per-minute", "--rpm", metavar="N"),
    click.option("--simultaneous", metavar="N", help="Replaces the limit per address."),
    click.option("--models", metavar="A,B", help="The only models that it may use."),
    click.option("--expires", "expires_at", metavar="WHEN", help="30d, 12h or a date (UTC)."),
    click.option("--moderation/--no-moderation", "moderated", default=None),
    click.option("--admin/--no-admin", default=None, help="May sign in at /admin."),
)


def _key_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@click.group()
def token() -> None:
    """Manage API keys. A change holds on every node when the command returns."""


@token.command()
@config_option
@_key_options
def add(config: Path | None, **options: Any) -> None:
    """Issue a key and print it. It cannot be shown again."""
    changes = _changes(options)
    with changing(config) as database:
        secret, key = database.run(issue_key, changes)
        click.echo(secret)
    click.echo(f"Issued the key with id {key.id}, {key.state}, in the {database.name}.", err=True)


@token.command("list")
@config_option
@format_option
def list_keys(config: Path | None, output: str) -> None:
    """List the keys with their limits and use."""
    database = database_of(config)
    totals = database.run(key_totals)
    keys = database.run(load_keys).values()
    show(_COLUMNS, [_row(key, totals.get(key.id, Totals())) for key in keys], output)


@token.command()
@click.argument("key")
@config_option
@_key_options
def edit(key: str, config: Path | None, **options: Any) -> None:
    """Change KEY, given by its id, its name or itself. The value `none` removes a limit."""
    if all(value is None for value in options.values()):
        raise SetupError("Nothing to change. `llm-server token edit --help` lists the options.")
    with changing(config) as database:
        edited = database.run(edit_key, key, _changes(options))
    click.echo(f"Changed the key with id {edited.id}.", err=True)


@token.command()
@click.argument("key")
@config_option
def revoke(key: str, config: Path | None) -> None:
    """Revoke KEY, given by its id, its name or itself. Its usage is kept."""
    with changing(config) as database:
        revoked = database.run(edit_key, key, KeyChanges(revoked=True))
    click.echo(f"Revoked the key with id {revoked.id}.", err=True)


def _changes(options: Json) -> KeyChanges:
    given = {name: value for name, value in options.items() if value is not None}
    values = {k: None if v in ("none", "never") and k != "name" else v for k, v in given.items()}
    if "models" in values:
        values["models"] = re.findall(r"[^,\s][^,]*", values["models"] or "")
    if when := values.get("expires_at"):
        values["expires_at"] = _moment(when)
    try:
        return KeyChanges.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Value error, ")
        raise SetupError(f"--{problem['loc'][0]}: {reason}.".replace("_", "-")) from None


def _moment(text: str) -> datetime:
    if span := re.fullmatch(r"(\d{1,5})([smhdw])", text):
        return datetime.now(UTC) + timedelta(**{_UNITS[span[2]]: int(span[1])})
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        raise SetupError(
            "--expires: give a span such as 30d, or a date such as 2030-01-31."
        ) from None


def _row(key: Key, totals: Totals) -> Json:
    at = key.expires_at
    expiry = None if at is None else datetime.fromtimestamp(int(at), UTC).isoformat()
    row = key.describe() | totals._asdict() | {"models": ",".join(key.models), "expires_at": expiry}
    return {column: row[column] for column in _COLUMNS}
