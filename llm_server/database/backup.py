"""A sound copy of the database and the config, made while the server runs."""

import contextlib
import shlex
import shutil
import sqlite3
import tempfile
from pathlib import Path

from llm_server.config.schema import Settings
from llm_server.errors import InvalidRequest

_MARK = "RESTORING.txt"
_HOW_TO_RESTORE = (
    b"This is a backup of llm-server. Its manual says how to restore it, in database.md.\n"
)


def back_up(settings: Settings, config: bytes, folder: Path) -> str:
    """Writes into `folder`, in place of an earlier backup. Returns what the admin should know."""
    database = folder / "llm-server.db"
    if not settings.mysql and not settings.sqlite_path.exists():
        raise InvalidRequest(f"There is no database at {settings.sqlite_path} to back up.")
    if (database.exists() or (folder / "config.yml").exists()) and not (folder / _MARK).exists():
        raise InvalidRequest(
            f"{folder} has a config or a database that is no backup. Name a new folder."
        )
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if (
            not settings.mysql
            and shutil.disk_usage(folder).free < 1.5 * settings.sqlite_path.stat().st_size
        ):
            raise InvalidRequest(f"The disk of {folder} has too little room for a backup.")
        # The files are whole before they replace the earlier ones.
        with tempfile.TemporaryDirectory(dir=folder) as drafts:
            for name, content in ((_MARK, _HOW_TO_RESTORE), ("config.yml", config)):
                Path(drafts, name).write_bytes(content)
            if not settings.mysql:
                _copy(settings.sqlite_path, Path(drafts, database.name))
            for draft in Path(drafts).iterdir():
                draft.chmod(0o600)
                draft.replace(folder / draft.name)
    except (OSError, sqlite3.Error) as error:
        raise InvalidRequest(
            f"Cannot write a backup to {folder}: {getattr(error, 'strerror', None) or error}."
        ) from None
    if not (server := settings.mysql):
        return f"Copied the database and the config to {folder}. Erasing does not reach that copy."
    login = ["-h", server.host, "-P", str(server.port), "-u", server.username, "-p"]
    command = shlex.join(["mariadb-dump", "--single-transaction", *login, server.database])
    dump = f"{command} > {shlex.quote(str(folder / 'dump.sql'))}"
    return f"Copied the config to {folder}. To add the MySQL database, run: (umask 077; {dump})"


def _copy(source: Path, target: Path) -> None:
    with (
        contextlib.closing(sqlite3.connect(source)) as live,
        contextlib.closing(sqlite3.connect(target)) as copy,
    ):
        live.backup(copy)  # In one step, it reads one snapshot and blocks no writer.
