"""The tables as they are today. Every change here needs a migration in migrations/versions."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

metadata = sa.MetaData()

LongText = sa.Text().with_variant(mysql.LONGTEXT(), "mysql")
RowId = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
# MySQL would otherwise take two keys that differ only in case for the same one.
MYSQL_OPTIONS: dict[str, Any] = {"mysql_charset": "utf8mb4", "mysql_collate": "utf8mb4_bin"}

prompts = sa.Table(
    "prompts",
    metadata,
    sa.Column("id", RowId, primary_key=True),
    sa.Column("request_id", sa.String(32), nullable=False, unique=True),
    sa.Column("timestamp", sa.Double, nullable=False, index=True),
    sa.Column("ip", sa.String(64), nullable=False),
    sa.Column("token", sa.String(16)),
    sa.Column("api", sa.String(32), nullable=False),
    sa.Column("model", sa.String(255), nullable=False),
    sa.Column("outcome", sa.String(16), nullable=False),
    sa.Column("is_error", sa.Boolean, nullable=False),
    sa.Column("status", sa.Integer, nullable=False),
    sa.Column("backend_response_code", sa.Integer),
    sa.Column("charged", sa.Boolean, nullable=False),
    sa.Column("prompt_tokens", sa.Integer, nullable=False),
    sa.Column("response_tokens", sa.Integer, nullable=False),
    sa.Column("queue_time", sa.Double),
    sa.Column("first_token_time", sa.Double),
    sa.Column("gen_time", sa.Double),
    # The long columns come last, so that SQLite can list rows without reading them.
    sa.Column("backend_url", sa.Text),
    sa.Column("request_url", sa.Text),
    sa.Column("error", sa.Text),
    sa.Column("headers", LongText),
    sa.Column("parameters", LongText),
    sa.Column("prompt", LongText),
    sa.Column("response", LongText),
    sa.Column("end_user", sa.String(64)),
    # What quotas did not count of `prompt_tokens`, since it repeated an earlier prompt.
    sa.Column("waived_tokens", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("timeline", sa.Text),  # JSON; see workers/timeline.py
    *(sa.Index(f"ix_prompts_{by}", by, "timestamp") for by in ("token", "ip", "model", "outcome")),
    **MYSQL_OPTIONS,
)

# pieces.py explains these three.
pieces = sa.Table(
    "pieces",
    metadata,
    sa.Column("scope", sa.String(32), primary_key=True),
    sa.Column("id", sa.String(16), primary_key=True),
    sa.Column("text", sa.Text, nullable=False),
    **MYSQL_OPTIONS,
)

manifests = sa.Table(
    "manifests",
    metadata,
    sa.Column("request_id", sa.String(32), primary_key=True),
    sa.Column("scope", sa.String(32), nullable=False, index=True),
    sa.Column("pieces", LongText, nullable=False),
    **MYSQL_OPTIONS,
)

stale_scopes = sa.Table(
    "stale_scopes",
    metadata,
    sa.Column("scope", sa.String(32), primary_key=True),
    sa.Column("marked_at", sa.Double, nullable=False),
    **MYSQL_OPTIONS,
)

# Only `token` is required, so that an admin can insert a plain key by hand.
token_auth = sa.Table(
    "token_auth",
    metadata,
    sa.Column("token", sa.String(700), primary_key=True),
    sa.Column("priority", sa.Integer, server_default="9999"),
    sa.Column("name", sa.String(255)),
    sa.Column("max_uses", sa.BigInteger),
    sa.Column("daily_tokens", sa.BigInteger),
    sa.Column("requests_per_minute", sa.Integer),
    sa.Column("simultaneous", sa.Integer),
    sa.Column("models", sa.Text),
    sa.Column("expires_at", sa.Double),
    sa.Column("moderated", sa.Boolean, server_default="1"),
    sa.Column("admin", sa.Boolean, server_default="0"),
    sa.Column("revoked", sa.Boolean, server_default="0"),
    sa.Column("created_at", sa.Double),
    sa.Column("tier", sa.String(64)),
    sa.Column("priority_given", sa.Boolean),
    sa.Column("no_log", sa.Boolean),
    sa.Column("user_header", sa.String(64)),
    sa.Column("key_id", sa.String(16)),  # once rotated; until then its hash gives the id
    sa.Column("rotated_at", sa.Double),
    sa.Column("lender", sa.Boolean),
    sa.Column("lent", sa.Boolean),  # null until its member has agreed or objected
    sa.Column("member", sa.String(16), index=True),  # null in the row of a member's first key
    sa.Column("label", sa.String(64)),
    sa.Column("origin", sa.String(32)),
    sa.Column("suspended", sa.Boolean),
    sa.Column("has_left", sa.Boolean),
    sa.Column("trusted", sa.Boolean),
    **MYSQL_OPTIONS,
)

# Never pruned: quotas are rebuilt from it. `token` is empty for callers without a key.
daily_usage = sa.Table(
    "daily_usage",
    metadata,
    sa.Column("token", sa.String(16), primary_key=True),
    sa.Column("day", sa.String(10), primary_key=True, index=True),
    sa.Column("model", sa.String(255), primary_key=True),
    sa.Column("requests", sa.BigInteger, nullable=False),
    sa.Column("prompt_tokens", sa.BigInteger, nullable=False),
    sa.Column("response_tokens", sa.BigInteger, nullable=False),
    sa.Column("waived_tokens", sa.BigInteger, nullable=False, server_default="0"),
    # Those that ran on their member's own GPU, and so count as no use.
    sa.Column("free_requests", sa.BigInteger, nullable=False, server_default="0"),
    **MYSQL_OPTIONS,
)

# credits.py explains the columns.
credits = sa.Table(
    "credits",
    metadata,
    sa.Column("member", sa.String(16), primary_key=True),
    sa.Column("backend", sa.String(64), primary_key=True),
    sa.Column("earned", sa.BigInteger, nullable=False),
    sa.Column("confirmed", sa.BigInteger, nullable=False),
    sa.Column("spent", sa.BigInteger, nullable=False),
    **MYSQL_OPTIONS,
)

hourly_load = sa.Table(
    "hourly_load",
    metadata,
    sa.Column("hour", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("requests", sa.BigInteger, nullable=False),
    sa.Column("response_tokens", sa.BigInteger, nullable=False),
    **MYSQL_OPTIONS,
)

# history.py explains these two, and events.py the third.
hourly_requests = sa.Table(
    "hourly_requests",
    metadata,
    sa.Column("hour", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("model", sa.String(255), primary_key=True),
    *(
        sa.Column(name, sa.Double, nullable=False)
        for name in (
            *("served", "refused", "failed", "cancelled", "timed_out", "queued"),
            *("slot_wait", "memory_wait", "load_wait", "backend_wait", "max_wait"),
        )
    ),
    **MYSQL_OPTIONS,
)

hourly_backends = sa.Table(
    "hourly_backends",
    metadata,
    sa.Column("hour", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("backend", sa.String(255), primary_key=True),
    *(
        sa.Column(name, sa.Double, nullable=False)
        for name in (
            *("attempts", "failures", "busy_seconds", "tokens", "writing_seconds"),
            *("prompt_tokens", "cached_tokens", "max_memory"),
        )
    ),
    **MYSQL_OPTIONS,
)

events = sa.Table(
    "events",
    metadata,
    sa.Column("kind", sa.String(16), primary_key=True),
    sa.Column("subject", sa.String(255), primary_key=True),
    sa.Column("number", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("timestamp", sa.Double, nullable=False, index=True),
    sa.Column("state", sa.String(64), nullable=False),
    sa.Column("text", sa.Text, nullable=False),
    **MYSQL_OPTIONS,
)

# Who was served in the last day, so that counting them never scans `prompts`.
visitors = sa.Table(
    "visitors",
    metadata,
    sa.Column("client", sa.String(64), primary_key=True),
    sa.Column("last_seen", sa.Double, nullable=False, index=True),
    **MYSQL_OPTIONS,
)

drained_backends = sa.Table(
    "drained_backends",
    metadata,
    sa.Column("backend", sa.String(700), primary_key=True),
    sa.Column("address", sa.Text),  # by which it is known after it has been renamed
    **MYSQL_OPTIONS,
)

admin_sessions = sa.Table(
    "admin_sessions",
    metadata,
    sa.Column("digest", sa.String(64), primary_key=True),
    sa.Column("token", sa.String(16), nullable=False),
    sa.Column("expires_at", sa.Double, nullable=False),
    **MYSQL_OPTIONS,
)

# Members' sign-ins, and links that each begin one. `token` is the id of the key that was used.
member_sessions = sa.Table(
    "member_sessions",
    metadata,
    sa.Column("digest", sa.String(64), primary_key=True),
    sa.Column("member", sa.String(16), nullable=False),
    sa.Column("token", sa.String(16)),
    sa.Column("is_link", sa.Boolean, nullable=False),
    sa.Column("expires_at", sa.Double, nullable=False),
    **MYSQL_OPTIONS,
)

# identities.py explains the columns.
identities = sa.Table(
    "identities",
    metadata,
    sa.Column("id", sa.String(64), primary_key=True),
    sa.Column("provider", sa.String(255), nullable=False),
    sa.Column("member", sa.String(16), nullable=False),
    sa.Column("name", sa.String(64), nullable=False),
    sa.Column("tier", sa.String(64)),
    sa.Column("tokens", sa.Text, nullable=False),
    sa.Column("confirmed_at", sa.Double, nullable=False),
    sa.Column("check_at", sa.Double, nullable=False, index=True),
    **MYSQL_OPTIONS,
)

# The same totals, in more detail. An address or a user that was erased or pruned is empty.
usage_detail = sa.Table(
    "usage_detail",
    metadata,
    sa.Column("day", sa.String(10), primary_key=True),
    sa.Column("token", sa.String(16), primary_key=True),
    sa.Column("address", sa.String(64), primary_key=True),
    sa.Column("model", sa.String(255), primary_key=True),
    sa.Column("backend", sa.String(255), primary_key=True),
    sa.Column("tier", sa.String(64), primary_key=True),
    sa.Column("end_user", sa.String(64), primary_key=True),
    sa.Column("requests", sa.BigInteger, nullable=False),
    sa.Column("prompt_tokens", sa.BigInteger, nullable=False),
    sa.Column("response_tokens", sa.BigInteger, nullable=False),
    sa.Column("waived_tokens", sa.BigInteger, nullable=False, server_default="0"),
    **MYSQL_OPTIONS,
)

# The hashes that keys had before they were rotated.
retired_keys = sa.Table(
    "retired_keys",
    metadata,
    sa.Column("digest", sa.String(64), primary_key=True),
    sa.Column("key_id", sa.String(16), nullable=False),
    **MYSQL_OPTIONS,
)

# Rows from before this time lose their text, also those that arrive later. `token` is a member's
# id, or `#` and the hash of an address or of a request's id.
erasures = sa.Table(
    "erasures",
    metadata,
    sa.Column("token", sa.String(16), primary_key=True),
    sa.Column("erased_at", sa.Double, nullable=False),
    **MYSQL_OPTIONS,
)

invites = sa.Table(
    "invites",
    metadata,
    sa.Column("digest", sa.String(64), primary_key=True),
    sa.Column("tier", sa.String(64)),
    sa.Column("max_uses", sa.Integer, nullable=False),
    sa.Column("uses", sa.Integer, nullable=False),
    sa.Column("expires_at", sa.Double),
    sa.Column("revoked", sa.Boolean, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False),
    **MYSQL_OPTIONS,
)

blocks = sa.Table(
    "blocks",
    metadata,
    sa.Column("network", sa.String(64), primary_key=True),
    sa.Column("ends_at", sa.Double),
    sa.Column("created_at", sa.Double, nullable=False),
    **MYSQL_OPTIONS,
)

# What holds for the whole cluster, such as maintenance.
switches = sa.Table(
    "switches",
    metadata,
    sa.Column("name", sa.String(32), primary_key=True),
    sa.Column("value", sa.Text, nullable=False),
    **MYSQL_OPTIONS,
)

# What each paid API has taken, or is taking now.
overflow_days = sa.Table(
    "overflow_days",
    metadata,
    sa.Column("backend", sa.String(255), primary_key=True),
    sa.Column("day", sa.String(10), primary_key=True),
    sa.Column("tokens", sa.BigInteger, nullable=False),
    **MYSQL_OPTIONS,
)
