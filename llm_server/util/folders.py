"""Where a node keeps the files that need not outlive it."""

import hashlib
import os
import stat
import tempfile
from pathlib import Path

from llm_server.errors import SetupError


def scratch_folder(data_dir: Path) -> Path:
    """Returns a private folder with a short path, the same one on every start with this `data_dir`.
    In memory where possible: metrics are mapped files, and writing to one on a full disk would kill
    the process."""
    memory = Path("/dev/shm")
    parent = memory if os.access(memory, os.W_OK) else Path(tempfile.gettempdir())
    name = hashlib.sha256(os.fsencode(data_dir.resolve())).hexdigest()[:12]
    folder = parent / f"llm-server-{os.getuid()}-{name}"
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode) or found.st_mode & 0o077:
        raise SetupError(f"{folder} is not private to this user. Remove it and start again.")
    return folder
