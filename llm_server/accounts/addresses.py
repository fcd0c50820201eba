"""Clients' addresses, however they are written."""

import contextlib
import re
import socket
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

_WITH_PORT = re.compile(r"\[(.+)\](?::\d+)?|([\d.]+):\d+")


# Not `is_private`, which also counts ranges that are merely reserved.
PRIVATE_NETWORKS = tuple(
    map(
        ip_network,
        (
            *("127.0.0.0/8", "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "169.254.0.0/16"),
            *("::1", "fc00::/7", "fe80::/10"),
        ),
    )
)


def parse_address(text: str) -> tuple[Address, str, str] | None:
    """Returns the address, its usual spelling, and the network that counts as one client."""
    with contextlib.suppress(OSError, ValueError):  # the usual case, without the slow parser
        return IPv4Address(socket.inet_pton(socket.AF_INET, text)), text, text
    if match := _WITH_PORT.fullmatch(text):
        text = match[1] or match[2]
    try:
        address = ip_address(text.partition("%")[0])
    except ValueError:
        return None
    if isinstance(address, IPv6Address):
        address = address.ipv4_mapped or address
    # One subscriber has a whole /64, and could otherwise use a new address for each request.
    network = ip_network((address, 64), strict=False) if address.version == 6 else address
    return address, str(address), str(network)


def is_within(address: Address, networks: tuple[Network, ...]) -> bool:
    return any(address in network for network in networks)
