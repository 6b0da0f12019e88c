"""Which network addresses a request may make the engine connect to. Nothing here touches the network."""

from collections.abc import Callable, Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from foveal.errors import MediaError
from foveal.media.errors import excerpt

Resolver = Callable[[str], Sequence[str]]
"""From a host name to its addresses."""

_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# Some Python releases call these global: protocol assignments, tunnels, and a cloud's host agent.
_NOT_PUBLIC = tuple(
    ip_network(block)
    for block in ("192.0.0.0/24", "192.88.99.0/24", "168.63.129.16/32", "2001::/23", "2002::/16")
)


def is_public(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv6Address):
        if address.ipv4_mapped is not None or address in _NAT64:
            return is_public(IPv4Address(address.packed[-4:]))
        if address not in _GLOBAL_UNICAST:
            return False
    return address.is_global and not address.is_multicast and not any(address in n for n in _NOT_PUBLIC)


def permitted_addresses(host: str, allowed_domains: Sequence[str], resolve: Resolver) -> Sequence[str]:
    """The addresses to connect to for `host`. The caller must use these, and not resolve it again."""
    if allowed_domains and _canonical(host) not in map(_canonical, allowed_domains):
        raise MediaError(f"{excerpt(host)} is not among the allowed media domains")
    addresses = resolve(host)
    if allowed_domains and not addresses:
        raise MediaError(f"{excerpt(host)} has no address")
    # One answer for unknown and private names, or requests could map the local network.
    if not allowed_domains and not (addresses and all(is_public(ip_address(a)) for a in addresses)):
        raise MediaError(f"{excerpt(host)} has no public address, and is not an allowed media domain")
    return addresses


def _canonical(host: str) -> str:
    return host.strip("[]").rstrip(".").lower().encode("idna").decode()
