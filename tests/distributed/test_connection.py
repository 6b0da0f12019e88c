import ipaddress
import os
import socket
import sys
from contextlib import ExitStack
from unittest import mock

import psutil
import pytest

from foveal import ConfigError
from foveal.distributed import ray_cluster
from foveal.distributed.ray_cluster import connected


def test_a_local_ray_keeps_to_loopback_and_has_no_dashboard(local_ray):
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    ids = {process.pid for process in processes}
    listening = [c.laddr for c in psutil.net_connections() if c.pid in ids and c.status == "LISTEN"]
    assert int(local_ray.rpartition(":")[2]) in {port for _, port in listening}
    assert all(ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback for host, _ in listening)
    commands = [" ".join(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"]) if p.pid in ids]
    assert not [command for command in commands if "dashboard.py" in command]


def test_rays_internals_are_changed_only_for_the_block():
    from ray._private import ray_constants, services

    before = ray_constants.ENABLE_RAY_CLUSTER, services.start_api_server
    with ExitStack() as stack:
        ray_cluster._keep_to_this_machine(stack)
        assert ray_constants.ENABLE_RAY_CLUSTER is False
        assert services.start_api_server is not before[1]
    assert before == (ray_constants.ENABLE_RAY_CLUSTER, services.start_api_server)


def test_a_connection_that_is_open_is_used_and_left_open(local_ray):
    import ray

    for address in (None, local_ray):
        with connected(address):
            assert ray.get_runtime_context().gcs_address == local_ray
    assert ray.is_initialized()
    with pytest.raises(ConfigError, match="has joined"), connected("127.0.0.1:1"):
        pass


def test_an_address_without_a_ray_is_refused():
    with socket.socket() as closed, mock.patch("ray.is_initialized", return_value=False):
        closed.bind(("127.0.0.1", 0))
        cases = {f"127.0.0.1:{closed.getsockname()[1]}": "refused", "head": "HOST:PORT"}
        for address, cause in cases.items():
            with pytest.raises(ConfigError, match=cause), connected(address):
                pass


def test_without_ray_the_extra_is_named():
    missing = mock.patch.object(ray_cluster, "find_spec", return_value=None)
    with missing, pytest.raises(ConfigError, match=r"foveal\[ray\]"), connected(None):
        pass


def test_leaving_restores_only_the_variables_that_joining_set(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", mock.Mock(is_initialized=lambda: False))
    monkeypatch.setattr(ray_cluster, "find_spec", lambda _: True)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    monkeypatch.setenv("PROGRAMS_OWN", "before")
    with connected("auto"):
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
        os.environ["PROGRAMS_OWN"] = "meanwhile"
    assert (os.environ["RAY_USAGE_STATS_ENABLED"], os.environ["PROGRAMS_OWN"]) == ("1", "meanwhile")
