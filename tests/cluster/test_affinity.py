from contextlib import ExitStack

import pytest

from foveal.cluster.affinity import TOLERATED_EXCESS, Affinity
from foveal.cluster.placement import cores_each
from foveal.cluster.traces import traces_of
from tests.server.client import image, said

SYSTEM = {"role": "system", "content": "Be brief."}
REPLY = {"role": "assistant", "content": "An owl."}


def chosen(affinity, body, ready=(0, 1)):
    with affinity.assigned(traces_of(body), ready) as index:
        return index


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"messages": said(image("a"), "Who?")}, {"messages": said("Where?", image("a", detail="low"))}),
        ({"messages": said({"type": "video", "url": "a"})}, {"text": "<video>", "video_data": ["a"]}),
        ({"input": [{"image": "a"}]}, {"input": said({"type": "input_image", "image_url": "a"})}),
        ({"messages": said("Who?")}, {"messages": [*said("Who?"), REPLY, *said("Why?")]}),
        ({"messages": said({"file": {"file_data": "a"}})}, {"input": said({"file_url": "a"})}),
        ({"prompt": "a" * 300}, {"prompt": "a" * 300 + "b" * 300}),
        ({"input_ids": [1] * 70}, {"input_ids": [1] * 70 + [2] * 70}),
    ],
)
def test_a_follow_up_goes_where_the_first_went(first, second):
    affinity = Affinity(2)
    assert chosen(affinity, first) == chosen(affinity, second) == 0
    assert chosen(affinity, {**second, "cache_salt": "another"}) == 1


def test_a_shared_system_message_draws_nobody():
    affinity = Affinity(2)
    assert [chosen(affinity, {"messages": [SYSTEM, *said(str(n))]}) for n in range(4)] == [0, 1, 0, 1]


def test_an_overloaded_replica_is_passed_over_and_then_both_hold_the_media():
    affinity, traces = Affinity(2), traces_of({"messages": said(image("a"))})
    with ExitStack() as stack:
        taken = [stack.enter_context(affinity.assigned(traces, (0, 1))) for _ in range(2 * TOLERATED_EXCESS)]
    assert taken == [0] * TOLERATED_EXCESS + [1] * TOLERATED_EXCESS


def test_a_lost_replica_holds_nothing():
    affinity, body = Affinity(2), {"messages": said(image("a"))}
    assert chosen(affinity, body, ready=[1]) == chosen(affinity, body) == 1
    affinity.forget(1)
    assert chosen(affinity, body) == 0


@pytest.mark.parametrize(
    ("machines", "replicas", "cores"),
    [([16], 2, 8), ([16], 3, 5), ([8, 8, 0], 3, 4), ([64, 4], 2, 32), ([2], 3, 0.5), ([1], 3, 0.33)],
)
def test_replicas_share_the_cores(machines, replicas, cores):
    assert cores_each(machines, replicas) == cores
