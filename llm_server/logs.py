"""Log lines, plain or JSON. Each is one line, and none holds a key."""

import _thread
import logging
import sys
import time

import orjson

from llm_server.config.schema import Settings
from llm_server.util.redaction import without_keys

_CONTROL_CHARACTERS = {code: f"\\x{code:02x}" for code in (*range(32), 127, 0x85, 0x2028, 0x2029)}


class _Plain(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        if fields := getattr(record, "fields", None):
            message = " ".join(
                [
                    f"{name}={value:.3f}" if isinstance(value, float) else f"{name}={value}"
                    for name, value in fields.items()
                    if value is not None and value != ""
                ]
            )
        else:
            message = record.getMessage()
        if not message.isprintable():
            message = message.translate(_CONTROL_CHARACTERS)
        if record.exc_info:
            message += "\n" + self.formatException(record.exc_info)
        return without_keys(f"{_moment(record)} {record.levelname} {message}")


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {"time": _moment(record), "level": record.levelname.lower()}
        entry |= getattr(record, "fields", None) or {"message": without_keys(record.getMessage())}
        if record.exc_info:
            entry["exception"] = without_keys(self.formatException(record.exc_info))
        return orjson.dumps(entry).decode()


def _moment(record: logging.LogRecord) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(record.created))


def _hide_keys(record: logging.LogRecord) -> bool:
    record.msg, record.args = without_keys(record.getMessage()), ()
    return True


def configure_logging(settings: Settings) -> None:
    logging.getLogger("gunicorn.access").addFilter(_hide_keys)  # an admin's own gunicorn has one
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False  # never shown
    logging._srcfile = None  # nor is the caller; the logging guide names this switch
    handler = logging.StreamHandler(sys.stderr)
    handler.lock = _thread.RLock()  # gevent's is slow, and not needed
    handler.setFormatter(_Json() if settings.log_format == "json" else _Plain())
    # Libraries stay at warnings: at debug level they would write URLs and SQL values.
    libraries = {"gunicorn.error": "WARNING", "urllib3": "ERROR"}
    for name, level in (libraries | {"llm_server": settings.log_level.upper()}).items():
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(level)
