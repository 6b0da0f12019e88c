from benchmarks.soak import SMALL_POOLS, Server, Soak
from tests.support.server import serving_here


def test_a_short_soak(server, tiny_smolvlm, monkeypatch):
    monkeypatch.setattr("foveal.server.connections.PATIENCE_SECONDS", 3)
    with serving_here(tiny_smolvlm, **SMALL_POOLS) as (_, url):
        soak = Soak(Server(url))
        checks = list(soak.run(requests=60, clients=24))
    checks.append(soak.compare(Server(str(server.base_url).rstrip("/"))))
    assert [check for check in checks if not check.passed] == []
    assert len(soak.fates) - soak.fates.count("large") == 60
    assert {-1, -2} <= soak.answers.keys()
