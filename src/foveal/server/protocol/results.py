"""Clients send tools' results as they finish, and templates show no ids by which to tell them apart."""

from collections.abc import Sequence
from itertools import groupby

from foveal.server.protocol.wire import Json


def in_order_of_calls(messages: Sequence[Json]) -> list[int]:
    """The messages' indices, with each run of results in the order of the calls that they answer."""
    order: list[int] = []
    ranks: dict[str, int] = {}
    for are_results, run in groupby(range(len(messages)), lambda i: messages[i].get("role") == "tool"):
        indices = list(run)
        if are_results:
            ids = {index: messages[index].get("tool_call_id") for index in indices}
            if all(isinstance(each, str) and each in ranks for each in ids.values()):
                indices = [index for _, index in sorted((ranks[str(ids[i])], i) for i in indices)]
        else:
            ranks = _ranks(messages[indices[-1]].get("tool_calls"))
        order += indices
    return order


def _ranks(calls: object) -> dict[str, int]:
    """Empty unless each call has an id of its own. The planner refuses those that are malformed."""
    if not isinstance(calls, list):
        return {}
    ids = [call["id"] for call in calls if isinstance(call, dict) and isinstance(call.get("id"), str)]
    return {each: rank for rank, each in enumerate(ids)} if len(set(ids)) == len(calls) else {}
