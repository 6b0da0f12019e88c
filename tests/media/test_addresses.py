"""The address policy as a pure function. Nothing here opens a socket."""

import pytest

from foveal.errors import MediaError
from foveal.media.addresses import permitted_addresses

PUBLIC = ["93.184.216.34", "2606:2800:220:1::1", "::ffff:93.184.216.34", "64:ff9b::5db8:d822"]
NOT_PUBLIC = [
    *("127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "100.64.0.1", "169.254.1.1"),
    *("192.0.0.192", "198.18.0.1", "203.0.113.1", "224.0.0.1", "240.0.0.1", "255.255.255.255"),
    *("::1", "::", "fe80::1%eth0", "fd00::1", "fec0::1", "ff0e::1", "2001:db8::1", "2001::1"),
    *("::ffff:10.0.0.1", "::10.0.0.1", "64:ff9b::a00:1", "64:ff9b:1::1", "2002:a00:1::"),
]


def test_public_addresses_are_permitted():
    assert permitted_addresses("photos.test", (), lambda host: PUBLIC) == PUBLIC


@pytest.mark.parametrize("address", NOT_PUBLIC)
def test_one_address_that_is_not_public_refuses_the_host(address):
    with pytest.raises(MediaError, match="no public address"):
        permitted_addresses("photos.test", (), lambda host: [PUBLIC[0], address])


def test_an_unknown_name_is_refused_like_a_private_one():
    with pytest.raises(MediaError, match="no public address"):
        permitted_addresses("photos.test", (), lambda host: [])


@pytest.mark.parametrize("host", ["store.test", "STORE.test.", "xn--bcher-kva.test"])
def test_an_allowed_host_may_be_private(host):
    assert permitted_addresses(host, ("Store.Test", "bücher.test"), lambda host: ["10.0.0.1"]) == ["10.0.0.1"]


@pytest.mark.parametrize("host", ["photos.test", "sub.store.test", "mystore.test", "store.test.other.test"])
def test_an_allow_list_excludes_other_hosts_before_resolving(host):
    with pytest.raises(MediaError, match="not among the allowed"):
        permitted_addresses(host, ("store.test",), lambda host: pytest.fail("resolved"))
