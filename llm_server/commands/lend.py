"""`llm-server lend`. It needs no config, and nothing of Linux's."""

import contextlib
import signal
import time
from typing import Any
from urllib.parse import SplitResult, urlsplit

import click
from gevent import monkey

from llm_server.errors import SetupError

_FLAGS = {"backend_url": "--backend", "api_key": "--backend-key", "concurrent_gens": "--slots"}


@click.command()
@click.option("--server", metavar="URL", required=True, help="The community's address.")
@click.option(
    "--key", envvar="LLM_SERVER_KEY", show_envvar=True, required=True, help="One that may lend."
)
@click.option("--backend", "backend_url", metavar="URL", required=True, help="Your engine.")
@click.option(
    "--backend-key",
    "api_key",
    metavar="KEY",
    envvar="LLM_SERVER_BACKEND_KEY",
    show_envvar=True,
    help="The key that it wants.",
)
@click.option("--model", metavar="NAME", help="Lend only this of its models.")
@click.option("--serve-as", metavar="NAME", help="The server's name for that model.")
@click.option(
    "--slots",
    "concurrent_gens",
    type=click.IntRange(1, 64),
    help="Replies at once. Default: found out.",
)
@click.option("--context-size", type=click.IntRange(1), help="In tokens. Default: what it reports.")
@click.option(
    "--hours", metavar="22:00-07:00", multiple=True, help="Lend only then, by this PC's clock."
)
@click.option("--pause-while", metavar="PROGRAM", multiple=True, help="Such as a game's file name.")
def lend(server: str, key: str, hours: list[str], pause_while: list[str], **engine: Any) -> None:
    """Lend your engine to a community. It only connects outward, so it works behind NAT."""
    monkey.patch_all()  # before anything has imported ssl
    from pydantic import ValidationError

    from llm_server.config.schema import BackendSettings
    from llm_server.lending.lender import Lender
    from llm_server.lending.own_engine import OwnEngine
    from llm_server.lending.pausing import Schedule

    if not (key := key.strip()).isascii() or not key.isprintable():
        raise SetupError("--key: should hold only ASCII letters, digits and punctuation.")
    try:
        settings = BackendSettings.model_validate(engine)
    except ValidationError as error:
        problem = error.errors()[0]
        flag = _FLAGS.get(name := str(problem["loc"][0]), name)
        raise SetupError(f"{flag}: {problem['msg'].removeprefix('Value error, ')}.") from None
    lender = Lender(_address(server), key, OwnEngine(settings), Schedule(hours, pause_while), _say)

    def leave(*_: object) -> None:
        if lender.is_leaving:
            raise SystemExit(1)
        lender.is_leaving = True

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, leave)
    lender.run()


def _address(server: str) -> SplitResult:
    with contextlib.suppress(ValueError):
        url = urlsplit(server.strip())
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            url.hostname.encode("idna")
            return url
    raise SetupError("--server: should be a URL that starts with https:// or http://.")


def _say(news: str) -> None:
    click.echo(f"{time.strftime('%H:%M:%S')} {news}")
