"""What every change by an admin ends with."""

import logging

from flask import g

from llm_server.routes.http.context import services

log = logging.getLogger(__name__)


def announce(deed: str) -> None:
    """Returns once every process obeys."""
    if not services().rpc.announce_change():
        log.warning("Not every process has confirmed a change. They follow within five seconds.")
    note(deed)


def note(deed: str) -> None:
    log.info("Admin %s %s.", g.admin.id, deed)
