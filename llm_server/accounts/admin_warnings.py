"""What an admin should hear before a change, on the command line, the admin API and the pages."""

import math
import time
from collections.abc import Callable, Collection, Iterable

from llm_server.accounts.addresses import Network, parse_address
from llm_server.cluster.names import unserved
from llm_server.config.schema import Settings
from llm_server.database.blocks import Block
from llm_server.database.keys import Key, MemberChanges, may_administer, seconds_of

ONLY_ADMIN = "This is the only admin key. Only the server's command line could make another."


def leaves_no_admin(
    keys: Iterable[Key], loses_rights: Callable[[Key], bool] = lambda _: False
) -> bool:
    return all(map(loses_rights, filter(may_administer, keys)))


def danger_of_blocking(network: Network, own_address: str, settings: Settings) -> str | None:
    if (own := parse_address(own_address)) and own[0] in network:
        return f"This covers your own address, {own[1]}, and would shut you out."
    covered = (proxy for proxy in settings.trusted_proxies if _overlap(proxy, network))
    if proxy := next(covered, None):
        return f"This covers the trusted proxy {proxy}, and so may shut out everyone behind it."
    return None


def doubt_about_block(block: Block, in_force: Iterable[Block]) -> str | None:
    """Returns a question about a block that may be a slip of the finger."""
    network, address = block.network, block.describe()["address"]
    if network.prefixlen < (16 if network.version == 4 else 32):
        return f"{address} is a very wide network, of {network.num_addresses:,} addresses."
    earlier = next((old for old in in_force if old.network == network), None)
    if earlier and block.ends_at and block.ends_at < (earlier.ends_at or math.inf):
        length = "for longer" if earlier.ends_at else "for good"
        return f"{address} is already blocked {length}. This would shorten its block."
    return None


def still_blocked(network: Network, in_force: Iterable[Block], settings: Settings) -> str:
    """Names the block that still covers a network, if there is one."""
    stored = [(block.network, "the block of") for block in in_force]
    configured = [
        (other, "the config's blocked_addresses, through") for other in settings.blocked_addresses
    ]
    for other, source in (*stored, *configured):
        if network.network_address in other and network.broadcast_address in other:
            return f"It stays blocked by {source} {other}."
    return ""


def _overlap(one: Network, other: Network) -> bool:
    return one.network_address in other or other.network_address in one


def warnings_about(
    changes: MemberChanges,
    keys: Collection[Key],
    edited: str,
    served: Collection[str],
    settings: Settings,
) -> list[str]:
    """Returns warnings about seldom meant changes to the key `edited`, or to a new one."""
    is_further = getattr(changes, "member", None) or any(
        key.id == edited and not key.is_first for key in keys
    )
    others = [] if is_further else [key for key in keys if key.member != edited]
    warnings = []
    if unknown := unserved(changes.models, served, settings):
        known = ", ".join(served)
        warnings.append(f"Models: this server has no {', '.join(unknown)}, only {known}.")
    if changes.expires_at and seconds_of(changes.expires_at) <= time.time():
        warnings.append("Expires: that time has passed, so the key will not work.")
    if changes.name and any(key.name.casefold() == changes.name.casefold() for key in others):
        warnings.append(f"Name: another member is already called {changes.name}.")
    return warnings
