"""Every setting, declared once. The sample config and the reference are made from this."""

import contextlib
import json
import os
import re
from dataclasses import replace
from functools import cached_property
from ipaddress import ip_network
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit, urlunsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    IPvAnyNetwork,
    model_validator,
)

from llm_server.generation import Json, Kind
from llm_server.generation_options import Options, Thinking
from llm_server.llm.detection import BACKENDS
from llm_server.sampling import Samplers
from llm_server.text.openai_options import SWITCHES, thinking_in

KEPT_AT_RELOAD = ("host", "port", "data_dir", "redis_url", "database_path", "mysql")
NEEDS_RESTART = (*KEPT_AT_RELOAD, "workers", "shutdown_grace", "lease_timeout")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def _url(*schemes: str) -> AfterValidator:
    def check(url: str) -> str:
        with contextlib.suppress(ValueError):  # its message could quote a password
            parts = urlsplit(url)
            parts.netloc.rpartition("@")[2].encode("idna")  # refuses an empty or overlong label
            has_host = parts.hostname and "," not in parts.hostname and parts.port != 0
            has_target = parts.path if parts.scheme == "unix" else has_host
            if parts.scheme in schemes and has_target and not any(c.isspace() for c in url):
                return url
        raise ValueError(f"should be a URL that starts with {schemes[0]}://")

    return AfterValidator(check)


def _base_url(url: str) -> str:
    """Normalises the URL, since nodes recognise a backend by it."""
    parts = urlsplit(url)
    login, at, host = parts.netloc.rpartition("@")
    host = host.lower().removesuffix(_DEFAULT_PORTS[parts.scheme])
    path = re.sub(r"(/v1(/chat)?)?((/chat)?/completions)?$", "", parts.path.rstrip("/"), count=1)
    return urlunsplit((parts.scheme, login + at + host, path, parts.query, ""))


def _header_safe(secret: str) -> str:
    if not (secret.isascii() and secret.isprintable()):
        raise ValueError("should hold only ASCII letters, digits and punctuation")
    return secret


def _listed(value: object) -> object:
    return [part.strip() for part in value.split(",") if part] if isinstance(value, str) else value


def ungrouped(value: object) -> object:
    """Pydantic would read 10.000 as ten, and 1,5GB as one byte."""
    if isinstance(value, str) and re.search(r"\d[,' ]\d|\.\d{3}$", value):
        raise ValueError("should be written like 10000 or 1.5, with no thousands mark or comma")
    return value


def _network(value: object) -> object:
    return ip_network(value, strict=False) if isinstance(value, str) else value


def _origin(url: str) -> str:
    """Spells a page's address as browsers do in the Origin header."""
    if url in ("*", "null"):
        return url
    parts = urlsplit(url.lower())
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("should be a page's address, such as https://chat.example.org")
    return f"{parts.scheme}://{parts.netloc.removesuffix(_DEFAULT_PORTS[parts.scheme])}"


def _modes(quote: str) -> str:
    *others, last = (f"{quote}{mode}{quote}" for mode in BACKENDS)
    return f"{', '.join(others)} or {last}"


def _known_mode(mode: str) -> str:
    if mode not in BACKENDS:
        raise ValueError("should be " + _modes("'"))
    return mode


def _scalar(value: object) -> object:
    """The file's values are all text, and to a template the text `false` is true."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return json.loads(value.lower())
    return value


def _default_data_dir() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "llm-server"


_lowercase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
BackendUrl = Annotated[
    str,
    BeforeValidator(lambda url: f"http://{url}" if "://" not in str(url) else url),
    _url("http", "https"),
    AfterValidator(_base_url),
]
ApiKey = Annotated[str, AfterValidator(str.strip), AfterValidator(_header_safe)]
Count = Annotated[int, Field(ge=1, le=2**31), BeforeValidator(ungrouped)]
Amount = Annotated[int, Field(ge=0, le=10**14), BeforeValidator(ungrouped)]
Size = Annotated[ByteSize, Field(gt=0), BeforeValidator(ungrouped)]
Seconds = Annotated[float, Field(gt=0, le=1e7)]
Port = Annotated[int, Field(ge=1, le=65535)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Names = Annotated[tuple[str, ...], BeforeValidator(_listed)]
Networks = Annotated[
    tuple[Annotated[IPvAnyNetwork, BeforeValidator(_network)], ...], BeforeValidator(_listed)
]


def setting(default: object, description: str, example: object = None, group: str = "") -> Any:
    """`example` stands in the sample config for a missing default. `group` opens a section."""
    extra: Json = {"example": example, "group": group}
    return Field(default, description=description, json_schema_extra=extra, validate_default=True)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=())


class BackendSettings(Section):
    backend_url: BackendUrl = setting(..., "The engine's address, with or without `/v1`.")
    concurrent_gens: Count | None = setting(
        None, "Generations at once, across all nodes. Default: the engine's slots, else learned."
    )
    mode: Annotated[str, _lowercase, AfterValidator(_known_mode)] | None = setting(
        None, f"{_modes('`')}. Default: detected."
    )
    api_key: ApiKey | None = setting(None, "The key that the engine wants.")
    name: str | None = setting(
        None, "A public label. Nodes that reach one engine by different URLs must give it one name."
    )
    context_size: Count | None = setting(None, "In tokens. Default: what the engine reports.")
    model: str | None = setting(
        None, "Serve only this of the engine's models; for an engine that lists none, its name."
    )
    serve_as: str | None = setting(
        None, "The public name of its model, whatever the engine calls it. One name makes one pool."
    )
    swaps_models: bool | None = setting(
        None, "The engine holds one model at a time. Default: true for those known to."
    )
    overflow_after: Annotated[float, Field(ge=0, le=1e7)] | None = setting(
        None,
        "Makes it a paid API that takes only what has waited so many seconds. Needs `serve_as`.",
    )
    overflow_daily_tokens: Amount | None = setting(None, "Its budget for a UTC day. Default: none.")
    stream_url: Annotated[str, _url("ws", "wss")] | None = setting(
        None, "oobabooga's websocket. Default: port 5005 beside port 5000, else the same port."
    )
    do_sample: bool = setting(
        False, "For `transformers serve`: sample even when a request names no temperature."
    )

    @model_validator(mode="after")
    def _overflow_is_whole(self) -> Self:
        if self.overflow_after is not None and not self.serve_as:
            raise ValueError("overflow_after needs serve_as, to name the model that it helps")
        if self.overflow_daily_tokens is not None and self.overflow_after is None:
            raise ValueError("overflow_daily_tokens needs overflow_after")
        return self

    @cached_property
    def address(self) -> str:
        """The URL without any user name, password and query, which may hold a key."""
        parts = urlsplit(self.backend_url)
        return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="").geturl()

    @property
    def id(self) -> str:
        return self.name or self.address


class SamplerSettings(Samplers):
    model_config = ConfigDict(extra="forbid", frozen=True)

    reasoning_effort: Annotated[Effort, _lowercase] | None = None
    chat_template_kwargs: dict[
        str, Annotated[bool | int | float | str, BeforeValidator(_scalar)]
    ] = Field({})

    @cached_property
    def values(self) -> Json:
        return self.chosen()

    def fill_in(self, options: Options) -> Options:
        if not (self.reasoning_effort or self.chat_template_kwargs):
            return options
        imposed = self.impose_on(options)
        thinking = options.thinking if options.thinking.is_set else imposed.thinking
        arguments = imposed.template_arguments | options.template_arguments
        return replace(options, thinking=thinking, template_arguments=arguments)

    def impose_on(self, options: Options) -> Options:
        if not (self.reasoning_effort or self.chat_template_kwargs):
            return options
        arguments = dict(self.chat_template_kwargs)
        own = thinking_in(arguments, Thinking.of(effort=self.reasoning_effort))
        thinking = (
            replace(own, is_shown=options.thinking.is_shown) if own.is_set else options.thinking
        )
        arguments = options.template_arguments | arguments
        return replace(options, thinking=thinking, template_arguments=arguments)

    def over(self, base: "SamplerSettings") -> "SamplerSettings":
        values = base.model_dump(exclude_unset=True) | self.model_dump(exclude_unset=True)
        # The base's own switch would beat this one's effort.
        beaten = (*SWITCHES, "reasoning_effort") if self.reasoning_effort else ()
        inherited = base.chat_template_kwargs.items()
        arguments = {name: value for name, value in inherited if name not in beaten}
        arguments |= self.chat_template_kwargs
        return SamplerSettings.model_validate(values | {"chat_template_kwargs": arguments})


class ModelSettings(Section):
    kind: Annotated[Kind, _lowercase] | None = setting(
        None, "`chat`, `embedding` or `rerank`. Default: found out, else by the model's name."
    )
    base: str | None = setting(
        None, "Makes this entry a preset: that model, with these settings on top of its own."
    )
    aliases: Names = setting((), "Other names for the model, in a URL or a request.")
    defaults: SamplerSettings = setting(
        {}, "Samplers, `reasoning_effort` and `chat_template_kwargs` for requests that name none."
    )
    forced: SamplerSettings = setting(
        {}, "The same, but they replace the request's. The effort `none` switches thinking off."
    )
    system_prompt: str = setting("", "Put before every chat's system message and every raw prompt.")

    def over(self, base: "ModelSettings") -> "ModelSettings":
        """Returns a preset's settings, with those of its base wherever it has none."""
        own = {
            "defaults": self.defaults.over(base.defaults),
            "forced": self.forced.over(base.forced),
        }
        rest = {"system_prompt": self.system_prompt or base.system_prompt, "kind": base.kind}
        return self.model_copy(update=own | rest)


class TierSettings(Section):
    priority: Annotated[int, Field(ge=0, le=999_999)] | None = setting(
        None, "Lower goes first. Default: 100 for a key, 9999 without one."
    )
    daily_tokens: Amount | None = setting(
        None, "Prompt and reply tokens per UTC day. Repeated prompt tokens count a tenth."
    )
    requests_per_minute: Amount | None = setting(None, "Requests in any 60 seconds.")
    simultaneous: Amount | None = setting(
        None, "Waiting plus running. Replaces the limit per address."
    )
    models: Names = setting((), "The only models that it may use. Default: all.")
    max_context: Count | None = setting(None, "Tokens of prompt and reply together.")
    max_new_tokens: Count | None = setting(None, "The longest reply, up to the server's own.")
    lent: bool | None = setting(
        None, "Whether its prompts may go to lent GPUs. Default: those of members who have agreed."
    )
    overflow: bool | None = setting(
        None, "Whether they may go to a paid API. Default: yes, unless `lent` is false."
    )


class SignInSettings(Section):
    provider: Annotated[Literal["discord", "oidc"], _lowercase] = setting(
        ..., "`discord` or `oidc`."
    )
    client_id: str = setting(..., "Of the application that you have registered there.")
    client_secret: Annotated[str, Field(min_length=1)] = setting(..., "Its secret.")
    issuer: Annotated[str, _url("https", "http")] | None = setting(
        None, "For `oidc`, the provider's URL."
    )
    guild: Annotated[str, Field(pattern=r"^\d+$")] | None = setting(
        None, "For `discord`, the id of your server."
    )
    groups_claim: str = setting(
        "groups",
        "For `oidc`, the claim that lists a person's groups, such as `realm_access.roles`.",
    )
    tiers: dict[str, str] = setting(
        {}, "The tier for each role's id or group's name. The first that matches counts."
    )
    everyone: str | None = setting(None, "The tier for all others. Without it they are refused.")
    check_interval: Seconds = setting(3600, "Seconds between checks that a member still belongs.")

    @property
    def address(self) -> str:
        return (self.issuer or "https://discord.com").rstrip("/")

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        needed = "guild" if self.provider == "discord" else "issuer"
        if not getattr(self, needed):
            raise ValueError(f"the provider {self.provider} needs {needed}")
        if not (self.tiers or self.everyone):
            raise ValueError("needs tiers or everyone, or nobody could sign in")
        return self


class MySQLSettings(Section):
    host: str = setting("127.0.0.1", "The database server.")
    port: Port = setting(3306, "Its port.")
    username: str = setting(..., "A user who may create and alter tables.")
    password: str = setting("", "That user's password.")
    database: str = setting(..., "An existing database.")
    tls: Annotated[Literal["preferred", "required", "verified"], _lowercase] | None = setting(
        None,
        "`required` refuses a server without TLS, and `verified` also checks its certificate and "
        "name. Default: `verified` with `tls_ca`, else `preferred`.",
    )
    tls_ca: Path | None = setting(
        None, "The certificates to verify it with. Default: the system's."
    )


class Settings(Section):
    cluster: tuple[BackendSettings, ...] = setting(
        (),
        "The engines. With only one, its keys may stand at the top level instead.",
        [{"backend_url": "http://127.0.0.1:8000", "concurrent_gens": 16}],
        group="Backends",
    )
    default_model: str | None = setting(
        None,
        "For requests that name no model. Default: the one that had most slots at the first start.",
        "org/model",
    )
    models: dict[str, ModelSettings] = setting(
        {},
        "Settings for each model, under its `serve_as` or the name that its engine reports.",
        {"org/model": {"aliases": ["big"], "defaults": {"temperature": 0.8}}},
    )
    connect_timeout: Seconds = setting(5, "Seconds to connect to an engine.")
    first_token_timeout: Seconds = setting(120, "Seconds that an engine may take to begin.")
    silence_timeout: Seconds = setting(30, "Seconds that an engine may take between tokens.")
    probe_interval: Seconds = setting(
        3, "Seconds between health checks. A backend that is down is checked at least every second."
    )

    host: str = setting(
        "127.0.0.1", "Where to listen. `0.0.0.0` lets other machines in.", group="Server"
    )
    port: Port = setting(5000, "The port for every API and page.")
    public_url: (
        Annotated[str, _url("https", "http"), AfterValidator(lambda url: url.rstrip("/"))] | None
    ) = setting(
        None,
        "The address that members use, for invites and the Connect card.",
        "https://llm.example.org",
    )
    alert_webhook_url: Annotated[str, _url("https", "http")] | None = setting(
        None, "A Discord or Slack webhook that is told of outages.", "https://example.org/hook"
    )
    workers: Count | None = setting(None, "Processes. Default: one per two cores, at most 4.", 2)
    trusted_proxies: Networks = setting(
        ["127.0.0.0/8", "::1"], "Addresses or networks whose forwarding header is believed."
    )
    client_ip_header: Annotated[Literal["x-forwarded-for", "cf-connecting-ip"], _lowercase] = (
        setting("x-forwarded-for", "That header: `x-forwarded-for` or `cf-connecting-ip`.")
    )
    shutdown_grace: Annotated[float, Field(ge=0, le=3600)] = setting(
        30, "Seconds that running replies get to finish after SIGTERM."
    )
    lease_timeout: Annotated[float, Field(ge=1, le=3600)] = setting(
        10, "Seconds after which a silent process loses its slots. Give all nodes the same."
    )
    log_format: Annotated[Literal["plain", "json"], _lowercase] = setting(
        "plain", "`plain` or `json`."
    )
    log_level: Annotated[Literal["debug", "info", "warning", "error"], _lowercase] = setting(
        "info", "`debug`, `info`, `warning` or `error`. Requests are logged at `info`."
    )

    data_dir: Path = Field(
        default_factory=_default_data_dir,
        description="Journals, the private Redis and the default database; one server at a time. "
        "Default: `llm-server` in the user's data folder.",
        json_schema_extra={"example": "../data", "group": "Storage"},
    )
    redis_url: Annotated[str, _url("redis", "rediss", "unix")] | None = setting(
        None,
        "An existing Redis or Valkey. Nodes that share one share the queue. Default: our own.",
        "redis://127.0.0.1:6379/0",
    )
    database_path: Path | None = setting(
        None, "The SQLite file. Default: `llm-server.db` in `data_dir`.", "../data/llm-server.db"
    )
    mysql: MySQLSettings | None = setting(
        None,
        "Use MySQL or MariaDB instead of SQLite.",
        {"host": "127.0.0.1", "username": "llm", "password": "0123", "database": "llm"},
    )
    log_prompts: bool = setting(True, "`false` keeps each request's row but none of its text.")
    log_retention_days: Annotated[float, Field(gt=0, le=1e5)] | None = setting(
        None, "Delete older rows; usage totals stay. Default: keep all.", 30
    )
    max_journal_bytes: Size = setting(
        "1GiB", "Disk that each process may use for rows while the database is away."
    )

    auth_required: bool | None = setting(
        None,
        "`true`: everyone needs a key. `false`: nobody does. Default: a caller needs one unless "
        "they are on a private network, or `tiers` has `anonymous`.",
        True,
        group="Access",
    )
    allowed_origins: Annotated[
        tuple[Annotated[str, AfterValidator(_origin)], ...], BeforeValidator(_listed)
    ] = setting(
        [],
        "Further web pages that may call without a key while `auth_required` is unset.",
        ["https://chat.example.org"],
    )
    share_prompt_cache: bool = setting(
        False, "`true` lets members share an engine's prefix cache, and so probe others' prompts."
    )
    tiers: dict[Annotated[str, Field(min_length=1, max_length=64)], TierSettings] = setting(
        {},
        "Limits for each member of a tier. `anonymous` is for callers without one, per address.",
        {"member": {"daily_tokens": 500000}, "anonymous": {"models": ["org/model"]}},
    )
    sign_in: SignInSettings | None = setting(
        None,
        "Lets members sign in with Discord or OpenID Connect.",
        {
            "provider": "discord",
            "client_id": "1234",
            "client_secret": "change-me",
            "guild": "5678",
            "everyone": "member",
        },
    )
    blocked_addresses: Networks = setting(
        [], "Addresses or networks that are refused.", ["203.0.113.0/24"]
    )
    simultaneous_requests_per_ip: Count = setting(
        3,
        "Waiting plus running. Unless you set it, it holds only for callers without a key, and a "
        "key may have 32. Keys of priority 0, or with a limit of their own, are exempt.",
    )
    queue_timeout: Seconds = setting(300, "Seconds that a request may wait for a slot.")
    preempt_after: Annotated[float, Field(ge=0, le=1e7)] = setting(
        15,
        "Seconds of waiting after which a request may have a heavy user's reply paused. 0: never.",
    )
    lender_credit: Annotated[float, Field(ge=0, le=1000)] = setting(
        1, "The tokens that a lender earns for each one that their GPU serves. 0: none."
    )
    max_queue_length: Annotated[int, Field(ge=0), BeforeValidator(ungrouped)] = setting(
        10000, "Waiting requests per model, counting those of equal or better priority."
    )
    token_counts_per_minute: Count = setting(
        1200, "Token counts that one address may ask of the engines. Cached ones are free."
    )

    max_new_tokens: Count = setting(
        8192,
        "The longest reply, and the length of a chat reply that names none (512 for raw prompts).",
        group="Limits",
    )
    max_choices: Count = setting(8, "Replies to one request: `n`, `best_of`, beams, prompts.")
    max_request_bytes: Size = setting("32MiB", "A body or a websocket frame.")
    max_json_depth: Annotated[int, Field(ge=8, le=200)] = setting(64, "Nesting in a request.")
    max_json_values: Count = setting(500000, "Commas and opening brackets in a request.")
    max_messages: Count = setting(10000, "Messages in a chat.")
    max_batch_inputs: Count = setting(2048, "Texts to embed, or documents to rank, in a request.")
    max_stop_strings: Count = setting(512, "Stop strings in a request.")
    max_stop_length: Count = setting(1024, "Characters in a stop string.")
    max_token_count_length: Count = setting(2000000, "Characters in a text to be counted.")
    max_address_bytes: Size = setting(
        "96MiB", "Of one address's requests that a process is receiving or has in hand."
    )
    max_process_bytes: Size = setting("640MiB", "The same, for all addresses together.")
    max_connections_per_ip: Count = setting(
        256, "To each process. Behind a trusted proxy, only websockets count."
    )
    refusals_per_minute: Count = setting(
        500, "For each address and process. Further ones are 429s, counted in one row."
    )
    request_timeout: Seconds = setting(60, "Seconds to send a request's headers, then its body.")
    send_timeout: Seconds = setting(60, "Seconds that a client may leave our output unread.")
    websocket_idle_timeout: Seconds = setting(30, "Seconds that a websocket may stay unused.")

    enable_streaming: bool = setting(True, "`false` refuses streamed requests.", group="APIs")
    errors_as_text: bool = setting(
        False, "Send Kobold and ooba refusals as 200 replies, for clients that show nothing else."
    )
    openai_silent_trim: bool = setting(False, "Drop the oldest turns to fit, instead of a 400.")
    openai_expose_our_model: bool = setting(
        True, "`false`: replies echo the model name that was asked for."
    )
    allowed_media_hosts: Names = setting(
        [],
        "Hosts from which an engine may fetch images. `data:` URLs always work.",
        ["example.org"],
    )

    openai_moderation_enabled: bool = setting(
        False, "Check requests before they take a slot.", group="Moderation"
    )
    openai_moderation_url: Annotated[str, _url("https", "http")] = setting(
        "https://api.openai.com/v1/moderations", "The whole endpoint."
    )
    openai_api_key: ApiKey | None = setting(None, "The key for that endpoint.", "sk-...")
    openai_moderation_scan_last_n: Count = setting(5, "How many of the last messages are sent.")
    openai_moderation_action: Annotated[Literal["steer", "block"], _lowercase] = setting(
        "steer", "`steer` tells the model to decline; `block` refuses, and covers raw prompts too."
    )
    openai_moderation_timeout: Seconds = setting(
        3, "Seconds after which `steer` serves a request unchecked, and `block` refuses it."
    )
    openai_org_name: str = setting("this community", "Whose policy the `steer` instruction names.")

    title: str = setting("llm-server", "The status page's title.", group="Status page")
    notice: str = setting("", "Plain text shown under it.", "Be kind. Prompts are logged.")

    thank_lenders: bool = setting(True, "Name the members whose GPUs are connected.")

    @property
    def sqlite_path(self) -> Path:
        return self.database_path or self.data_dir / "llm-server.db"

    @property
    def local_url(self) -> str:
        host = "127.0.0.1" if self.host in ("0.0.0.0", "::") else self.host
        return f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"

    @model_validator(mode="after")
    def _tiers_are_known(self) -> Self:
        named = (*self.sign_in.tiers.values(), self.sign_in.everyone) if self.sign_in else ()
        if unknown := next((tier for tier in named if tier and tier not in self.tiers), None):
            raise ValueError(f"sign_in: the tier {unknown} is not under tiers")
        return self

    @model_validator(mode="after")
    def _names_are_unique(self) -> Self:
        ids = [backend.id for backend in self.cluster]
        names = [name for model, its in self.models.items() for name in {model, *its.aliases}]
        for key, values in (("cluster", ids), ("models", names)):
            if twice := next((value for value in values if values.count(value) > 1), None):
                raise ValueError(f"{key}: {twice} is listed twice")
        presets = {
            name for model, its in self.models.items() if its.base for name in (model, *its.aliases)
        }
        if chained := next(
            (
                its.base
                for its in self.models.values()
                if its.base and its.base.removesuffix(":latest") in presets
            ),
            None,
        ):
            raise ValueError(f"models: {chained} is a preset, and so cannot be the base of one")
        return self
