"""Tensors in replies: the memory that they take, and their two spellings."""

import base64
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import torch
from numpy.typing import NDArray

from foveal.engine.admission import Ticket
from foveal.engine.jobs import Job
from foveal.outputs import RequestOutput
from foveal.server.service import Service
from foveal.step import HeadCall, Pool

Encoding: TypeAlias = Literal["float", "base64"]
_BYTES_PER_VALUE = {"float": 48, "base64": 20}  # the value, and the copies of its text on the way out


def charge_states(service: Service, ticket: Ticket, jobs: Sequence[Job], encoding: Encoding) -> None:
    """Before the jobs run, so that a result with no room is never computed."""
    values = 0
    for planned, params in jobs:
        if isinstance(pool := planned.readout, Pool):
            longest = len(planned.layout.token_ids) + (params.max_tokens or 0)
            values += pool.dimensions * (min(longest, service.max_length) if pool.kind == "ALL" else 1)
    ticket.charge(values * _BYTES_PER_VALUE[encoding])


async def pooled(
    service: Service, ticket: Ticket, jobs: Sequence[Job], request_id: str, field: str, encoding: Encoding
) -> list[RequestOutput]:
    charge_states(service, ticket, jobs, encoding)
    outputs = await service.finish(ticket, jobs, request_id, field)
    for job, output in zip(jobs, outputs, strict=True):
        if isinstance(job.planned.readout, HeadCall):  # only now is its size known
            ticket.charge(output._tensors[0].numel() * _BYTES_PER_VALUE[encoding])
    return outputs


def array_of(tensor: torch.Tensor) -> NDArray[Any]:
    """Narrower floats, which few clients can read, become float32."""
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return (tensor.float() if is_narrow else tensor).numpy()


def spelt(array: NDArray[Any], encoding: Encoding) -> object:
    """For `json_response`. Base64 holds the values little-endian, in row-major order."""
    if encoding == "float":
        return array
    return base64.b64encode(array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()).decode()
