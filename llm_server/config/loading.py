"""Makes Settings from the file, the environment and the command line, the last of which wins."""

import difflib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from llm_server.config.document import Document, KeyPath, read_document, read_value
from llm_server.config.schema import (
    BackendSettings,
    ModelSettings,
    MySQLSettings,
    SamplerSettings,
    Settings,
    TierSettings,
)
from llm_server.errors import SetupError
from llm_server.generation import Json

DEFAULT_FILE = Path("config/config.yml")
ENV_PREFIX = "LLM_SERVER_"

_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}")
_PROSE = ("title", "notice", "openai_org_name", "models")
_CHECKOUT = Path(__file__).parents[2]
_BACKEND_KEYS = tuple(BackendSettings.model_fields)
_ENV_PATHS: Mapping[str, KeyPath] = {
    **{ENV_PREFIX + key.upper(): (key,) for key in (*Settings.model_fields, *_BACKEND_KEYS)},
    **{f"{ENV_PREFIX}MYSQL_{key.upper()}": ("mysql", key) for key in MySQLSettings.model_fields},
}


@dataclass(frozen=True)
class ConfigSource:
    path: Path | None = None
    flags: Json = field(default_factory=dict)
    launched: Json | None = None  # the backend that `--model` adds to the others
    optional: bool = False  # the file need not exist yet, and applies once it does

    @classmethod
    def find(cls, path: Path | None = None) -> "ConfigSource":
        if named := path or os.environ.get(ENV_PREFIX + "CONFIG"):
            return cls(Path(named).absolute())
        use_checkout = not DEFAULT_FILE.exists() and (_CHECKOUT / "start.sh").exists()
        return cls((_CHECKOUT if use_checkout else Path.cwd()) / DEFAULT_FILE, optional=True)

    def read(self) -> bytes:
        if not self.path or (self.optional and not os.path.exists(self.path)):
            return b""
        try:
            return self.path.read_bytes()
        except OSError as error:
            raise SetupError(f"Cannot read {self.path}: {error.strerror}.") from None

    def load(self, content: bytes | None = None) -> Settings:
        """Raises SetupError with one line for each mistake."""
        document = read_document(self.read() if content is None else content)
        draft = _Draft(document, self.path)
        draft.fill_in_variables(os.environ)
        draft.add_environment(os.environ)
        draft.add_flags(self.flags)
        draft.gather_cluster(self.launched)
        return draft.validate()


class _Draft:
    def __init__(self, document: Document, file: Path | None) -> None:
        self._document = document
        self._file = file
        self._values = document.values
        self._origins: dict[KeyPath, str] = {}
        self._moved: dict[KeyPath, KeyPath] = {}
        self._mistakes = [f"{self._place(line)}: {what}" for line, what in document.mistakes]

    def fill_in_variables(self, environment: Mapping[str, str]) -> None:
        """Expands `${NAME}`, except in text that members or models read, where it could leak."""

        def filled(value: Any, path: KeyPath) -> Any:
            def variable(found: re.Match[str]) -> str:
                if found[1] not in environment:
                    where = self._origin(path)
                    self._mistakes.append(f"{where}: the variable {found[1]} is not set")
                return environment.get(found[1], found[0])

            if isinstance(value, dict):
                return {key: filled(inner, (*path, key)) for key, inner in value.items()}
            if isinstance(value, list):
                return [filled(inner, (*path, at)) for at, inner in enumerate(value)]
            is_meant = isinstance(value, str) and path[0] not in _PROSE
            return _VARIABLE.sub(variable, value) if is_meant else value

        self._values = filled(self._values, ())

    def add_environment(self, environment: Mapping[str, str]) -> None:
        for name, text in sorted(environment.items()):
            if not name.startswith(ENV_PREFIX) or name == ENV_PREFIX + "CONFIG" or not text:
                continue
            if path := _ENV_PATHS.get(name):
                self._set_from_environment(path, name, text)
            elif likely := difflib.get_close_matches(name, _ENV_PATHS, 1, cutoff=0.92):
                self._mistakes.append(f"{name}: unknown variable; did you mean {likely[0]}?")

    def _set_from_environment(self, path: KeyPath, name: str, text: str) -> None:
        *sections, key = map(str, path)
        values = self._values
        for section in sections:
            if not isinstance(values.get(section), dict):
                values[section] = {}
            values = values[section]
        holds_text = sections or key.endswith(("title", "notice", "name", "api_key"))
        values[key] = read_value(text) if text[0] in "[{" and not holds_text else text
        self._origins[path] = name
        rival = {"backend_url": "cluster", "cluster": "backend_url"}.get(key)
        if rival and (rival,) not in self._origins:  # the file's backends give way
            self._values.pop(rival, None)

    def add_flags(self, flags: Json) -> None:
        for key, value in flags.items():
            self._values[key] = value
            self._origins[(key,)] = "--backend" if key == "cluster" else f"--{key}"
        if "cluster" in flags:
            self._values.pop("backend_url", None)

    def gather_cluster(self, launched: Json | None) -> None:
        """Backend keys at the top level make one backend, or are defaults for those listed."""
        shared = {key: self._values.pop(key) for key in _BACKEND_KEYS if key in self._values}
        entries = self._values.get("cluster", [])
        if isinstance(entries, str):
            entries = entries.replace(",", " ").split()
        elif not isinstance(entries, list):
            entries = [entries]
        if "backend_url" in shared:
            if entries:
                where = self._origin(("backend_url",))
                self._mistakes.append(f"{where}: backend_url cannot stand beside cluster")
            entries = entries or [{}]
        cluster = [{"backend_url": e} if isinstance(e, str) else e for e in entries]
        for at, entry in enumerate(cluster):
            for key in shared.keys() - entry.keys() if isinstance(entry, dict) else ():
                entry[key] = shared[key]
                self._moved["cluster", at, key] = (key,)
        if not cluster and shared:  # unused so far, but a mistake in one is still a mistake
            self._check_unused(shared)
        if launched:
            inherited = {
                key: shared[key]
                for key in shared.keys() & {"context_size", "concurrent_gens", "serve_as"}
            }
            self._moved |= {("cluster", len(cluster), key): (key,) for key in inherited}
            cluster.append(launched | inherited)
        self._values["cluster"] = cluster

    def _check_unused(self, shared: Json) -> None:
        try:
            BackendSettings.model_validate({"backend_url": "http://unused", **shared})
        except ValidationError as error:
            at = ("cluster", -1)  # as if it were listed
            self._moved |= {(*at, key): (key,) for key in shared}
            self._mistakes += [
                self._describe({**problem, "loc": (*at, *problem["loc"])})
                for problem in error.errors()
            ]

    def validate(self) -> Settings:
        for *sections, key in (("data_dir",), ("database_path",), ("mysql", "tls_ca")):
            values = self._values.get(sections[0]) if sections else self._values
            if isinstance(values, dict) and isinstance(path := values.get(key), str):
                from_file = self._file and (*sections, key) not in self._origins
                base = self._file.parent if self._file and from_file else Path.cwd()
                values[key] = os.path.normpath(base / os.path.expanduser(path))
        try:
            settings = Settings.model_validate(self._values)
        except ValidationError as error:
            self._mistakes += [self._describe(problem) for problem in error.errors()]
        if self._mistakes:
            raise SetupError("\n".join(dict.fromkeys(self._mistakes)))
        return settings

    def _describe(self, problem: Mapping[str, Any]) -> str:
        path: KeyPath = self._moved.get(problem["loc"], problem["loc"])
        name = ".".join(part for part in path if isinstance(part, str))
        # The value is never quoted: it may be a secret.
        reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if problem["type"] == "extra_forbidden":
            likely = difflib.get_close_matches(str(path[-1]).lower(), _keys_beside(path), 1)
            likely = ["max_new_tokens, at the top level"] if path[-1] == "max_tokens" else likely
            reason = f"unknown key; did you mean {likely[0]}?" if likely else "unknown key"
        elif problem["type"] == "missing":
            reason = "is required"
            if asking := self._variables_of(path[:-1]):
                wanted = f"{ENV_PREFIX}{name.replace('.', '_').upper()}"
                return f"{asking}: {name} is required too; set {wanted}, or put it in the file"
        elif (blamed := (*path, reason.partition(" ")[0])) in self._moved:
            path = self._moved[blamed]  # a rule about a backend starts with the key that breaks it
        elif not path:
            name, _, reason = reason.partition(": ")
            path = (name,)
        return f"{self._origin(path)}: {name}: {reason}"

    def _variables_of(self, section: KeyPath) -> str:
        """Names the environment variables that alone have created a section."""
        if section in self._document.lines:
            return ""
        return ", ".join(name for path, name in self._origins.items() if path[:-1] == section)

    def _origin(self, path: KeyPath) -> str:
        outside = self._origins.get(path[:2]) or self._origins.get(path[:1])
        return outside or self._place(self._document.line_of(path))

    def _place(self, line: int) -> str:
        file = self._file or "the config"
        return f"{file}, line {line}" if line else str(file)


def _keys_beside(path: KeyPath) -> list[str]:
    section: type[BaseModel]
    match path:
        case ("cluster", _, _):
            section = BackendSettings
        case ("tiers", _, _):
            section = TierSettings
        case ("mysql", _):
            section = MySQLSettings
        case ("models", _, _):
            section = ModelSettings
        case ("models", _, _, _):
            section = SamplerSettings
        case _:
            return [*Settings.model_fields, *_BACKEND_KEYS]
    return list(section.model_fields)
