"""The op list. Activations are [rows, width], with the rows of all requests or units packed together."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, Self, TypeAlias

import torch
from torch import Tensor

from foveal.core.step import StateSlots
from foveal.ops.coded import Form, Matrix, as_floats, form_of

Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "quick_gelu"]
Role: TypeAlias = Literal["plain", "quantized", "layer", "sensitive", "expert", "block"]
"""What a matrix is for, which decides how far it may be rounded.

A "plain" one keeps full precision, and a "quantized" one takes the narrow format. `embed` can read both.
Only `linear` can read the others, and it may round their inputs: those of a decoder's "layer", its
"sensitive" projections, an "expert", and a tower's "block".
"""
Packed: TypeAlias = Any
"""A weight matrix, an adapter or a layer's cache, in a form that only the back end that made it can read."""
Lengths: TypeAlias = Any
"""Of the segments of packed rows: a list, or the form that `capture_vision` hands on in its place."""


@dataclass(frozen=True)
class Norm:
    weight: Tensor  # [width], float32
    bias: Tensor | None
    eps: float
    centered: bool  # LayerNorm if set, else RMSNorm


@dataclass(frozen=True)
class Linear:
    weight: Packed
    bias: Tensor | None = None
    site: int = -1  # its number among the layers that adapters can update


class LowRank(NamedTuple):
    """Adds `expand @ shrink` to a layer's weight, and multiplies each row of the sum by its `scale`."""

    shrink: Tensor  # [rank, inputs]
    expand: Tensor  # [outputs, rank]
    scale: Tensor | None = None  # [outputs], float32


class AdapterRows(NamedTuple):
    first: int
    length: int
    adapter: Packed


@dataclass(frozen=True, eq=False)
class RotaryTable:
    """Frequency i turns with the position on axis `axes[i]`. All kinds of rotary differ only in this."""

    frequencies: Tensor  # [head_dim / 2], float32, on the CPU
    axes: Tensor  # [head_dim / 2], int64, on the CPU
    gain: float = 1.0  # a decoder scales what it turns by this, in both queries and keys

    @property
    def dim(self) -> int:
        return 2 * len(self.frequencies)


@dataclass(frozen=True)
class Heads:
    query: int
    key_value: int
    dim: int


@dataclass(frozen=True, eq=False)
class AttentionKind:
    """How a layer departs from plain causal attention."""

    window: int = 0  # a token sees only this many, itself among them; 0 for all
    sees_spans: bool = False  # an image's tokens also see its later ones
    unrotated: int = 0  # the last dimensions of a head, which the rotation leaves out
    adjacent_pairs: bool = False  # it turns dimension 2i with 2i + 1, and not i with i + half
    gated: bool = False  # each query is followed by a gate, whose sigmoid scales that head's output
    source: int | None = None  # the layer whose cache it reads; `qkv` then holds only queries
    keys_are_values: bool = False  # before their norm and rotation; `qkv` then holds no values
    value_norm: Norm | None = None


CAUSAL = AttentionKind()


class DeltaShape(NamedTuple):
    key_heads: int
    value_heads: int  # head i uses key head i // (value_heads / key_heads)
    key_dim: int
    value_dim: int
    taps: int  # of the convolution

    @property
    def channels(self) -> int:
        """The queries, keys and values, which the convolution reads."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


class ConvolutionShape(NamedTuple):
    channels: int
    taps: int

    @property
    def state_floats(self) -> int:
        return (self.taps - 1) * self.channels


StateShape: TypeAlias = DeltaShape | ConvolutionShape


@dataclass(frozen=True)
class DeltaRule:
    """A gated delta net's own weights, in float32."""

    shape: DeltaShape
    filter: Tensor  # [taps, channels], the oldest tap first
    rates: Tensor  # [value_heads]: a state decays by exp(-rate * softplus(step + step_bias))
    step_biases: Tensor
    norm: Norm  # of each head's output


@dataclass(frozen=True)
class Experts:
    weights: Packed  # from `Backend.pack_experts`
    chosen: int  # for each row
    norm: Norm  # of their input
    activation: Activation
    scales: Tensor | None = None  # [experts], float32: of each one's output


@dataclass(frozen=True)
class Batch:
    """One step's rows: sequence i brings `counts[i]` tokens, and has `starts[i]` in `pages[i]` already."""

    starts: Sequence[int]
    counts: Sequence[int]
    pages: Sequence[Sequence[int]]
    rotations: Mapping[RotaryTable, Tensor]  # from `Backend.rotation`; a mixer gets only its layer's
    layout: Packed = None  # the first three in the back end's own form, which then stands for them
    spans: Sequence[Sequence[tuple[int, int]]] = ()  # each sequence's images, if a layer `sees_spans`
    states: Sequence[StateSlots] = ()  # each sequence's, if a layer is recurrent
    layer_inputs: Sequence[Tensor] = ()  # [rows, width] for each layer, if the layers take any

    @classmethod
    def of(cls, rotations: Mapping[RotaryTable, Tensor], *sequences: Any, layout: Packed = None) -> Self:
        """`sequences` are the first three fields, if there are any."""
        starts, counts, pages = sequences or ((), (), ())
        return cls(starts, counts, pages, rotations, layout)


class CaptureError(RuntimeError):
    """A function did something that its recording would leave out."""


Forward: TypeAlias = Callable[[Tensor, Batch], Tensor]


class VisionForward(Protocol):
    def __call__(self, rows: int, *inputs: Tensor | Sequence[int] | None) -> Tensor:
        """`rows` is how many the result has."""


class Backend(ABC):
    name: str
    device: torch.device
    dtype: torch.dtype  # of activations
    weight_bytes: int  # of one packed weight
    captures = True  # whether functions may be recorded and replayed
    is_asynchronous = False  # whether ops return before their work is done, and take their indices as tensors
    _adapted: Sequence[AdapterRows] = ()
    _pause: Callable[[], None] | None = None

    @abstractmethod
    def pack(self, *parts: Tensor) -> Packed:
        """Copies [outputs, inputs] of any float type, one part below another, for `linear` and `embed`."""

    def pack_quantized(self, *parts: Tensor) -> Packed:
        """As `pack`, but in the narrow format that the back end was made with, if any."""
        return self.pack(*parts)

    def pack_as(self, role: Role, *parts: Matrix) -> Packed:
        """As `pack`, in the form that suits `role`. By default, codes are widened and not rounded again."""
        if any(map(form_of, parts)) or role in ("plain", "block"):
            return self.pack(*map(as_floats, parts))
        return self.pack_quantized(*map(as_floats, parts))

    def bytes_as(self, role: Role, outputs: int, inputs: int, form: Form | None) -> int:
        """The size of what `pack_as` makes."""
        if form or role in ("plain", "block"):
            return outputs * inputs * self.weight_bytes
        return self.quantized_bytes(outputs, inputs)

    def pack_experts(self, experts: Iterable[tuple[Matrix, Matrix, Matrix]]) -> Packed:
        """From each one's gate, up and down projections."""
        return [tuple(self.pack_as("expert", each) for each in matrices) for matrices in experts]

    def quantized_bytes(self, outputs: int, inputs: int) -> int:
        """The size of what `pack_quantized` makes."""
        return outputs * inputs * self.weight_bytes

    @abstractmethod
    def pack_adapter(self, updates: Mapping[int, LowRank]) -> Packed:
        """Takes an adapter's updates, by site."""

    @contextmanager
    def adapting(self, runs: Sequence[AdapterRows]) -> Iterator[None]:
        """Within this, `linear` adds these adapters' updates to these rows, so models need not know of them.

        The runs ascend. They may reach past an op's last row: a tower's ops differ in their rows.
        """
        self._adapted = runs
        try:
            yield
        finally:
            self._adapted = ()

    @property
    def is_adapting(self) -> bool:
        return bool(self._adapted)

    @contextmanager
    def pausing(self, pause: Callable[[], None]) -> Iterator[None]:
        """Within this, `linear` and `attention` call `pause` before each piece of their work."""
        self._pause = pause
        try:
            yield
        finally:
            self._pause = None

    def _may_pause(self) -> None:
        if self._pause is not None:
            self._pause()

    @abstractmethod
    def new_cache(self, pages: int, heads: Heads) -> Packed:
        """One layer's keys and values. On a CPU, memory is touched only as pages are written."""

    @abstractmethod
    def page_bytes(self, heads: Heads) -> int:
        """The size of one page in one layer's cache."""

    @abstractmethod
    def new_states(self, slots: int, shape: StateShape) -> Packed:
        """One recurrent layer's cache."""

    @abstractmethod
    def state_bytes(self, shape: StateShape) -> int:
        """The size of one slot in it."""

    @abstractmethod
    def embed(self, table: Packed, ids: Tensor) -> Tensor:
        """The rows of `table` at `ids`, which are int64 and on the CPU."""

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    @abstractmethod
    def rowwise(
        self,
        x: Tensor,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        factor: Tensor | None = None,
        residual: Tensor | None = None,
        scale: float = 1.0,
        cap: float = 0.0,
    ) -> Tensor:
        """y = (activation(norm(x)) * factor + residual) * scale, or with a cap, cap * tanh(y / cap)."""

    @abstractmethod
    def gate(self, x: Tensor, activation: Activation) -> Tensor:
        """The activation of each row's first half, times its second half."""

    @abstractmethod
    def linear(
        self,
        x: Tensor,
        layer: Linear,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        up: Linear | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """activation(layer(norm(x))) * up(norm(x)) + residual"""

    def best_logits(self, x: Tensor, head: Linear, count: int) -> Tensor:
        """As `linear`, but only each row's `count` largest need be exact. The others stay below those."""
        return self.linear(x, head)

    @abstractmethod
    def rotation(self, positions: Tensor, table: RotaryTable) -> Tensor:
        """From int64 positions [axes, rows] on the CPU to float32 [rows, head_dim]: cosines, then sines."""

    @abstractmethod
    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        heads: int,
        query_lengths: Lengths,
        key_lengths: Lengths,
        rotation: Tensor | None = None,
    ) -> Tensor:
        """Each segment of queries attends to all of its own segment of keys. Nothing is cached."""

    @abstractmethod
    def paged_attention(
        self,
        qkv: Tensor,
        cache: Packed,
        heads: Heads,
        batch: Batch,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
        kind: AttentionKind = CAUSAL,
    ) -> Tensor:
        """Normalises and rotates queries and keys, caches keys and values, and attends causally."""

    @abstractmethod
    def gated_delta(self, x: Tensor, steps: Tensor, states: Packed, rule: DeltaRule, batch: Batch) -> Tensor:
        """A causal convolution and SiLU, the gated delta rule, and a norm that a SiLU gates.

        A row of `x` is the convolution's channels and the output's gates. One of `steps` is each head's beta,
        and then each one's step.
        """

    @abstractmethod
    def short_convolution(self, x: Tensor, taps: Tensor, states: Packed, batch: Batch) -> Tensor:
        """From rows of (a, b, values) to b * conv(a * values), where each channel has a causal filter.

        `taps` is [taps, channels] in float32, the oldest first.
        """

    @abstractmethod
    def moe(
        self, x: Tensor, experts: Experts, scores: Tensor, shared: Tensor | None, residual: Tensor | None
    ) -> Tensor:
        """Adds up each row's best experts, weighed by the softmax of their `scores`, [rows, experts].

        With `shared`, the scores have one more column, whose sigmoid weighs those rows.
        """

    def synchronize(self) -> None:
        """Waits for the work that has been launched. It raises if the device has failed."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows.to(self.device))

    def add_rows(self, x: Tensor, rows: Tensor, values: Tensor) -> Tensor:
        return x.index_add(0, rows.to(self.device), values)

    def capture(
        self, forward: Forward, width: int, tables: Sequence[RotaryTable], input_widths: Sequence[int] = ()
    ) -> Forward:
        """Gives a faster twin of `forward`, whose result holds until its next call.

        `forward` may only pass its rows from op to op, and must call the same ops for every batch.
        Batches have a rotation for each of `tables`, and layer inputs of `input_widths`.
        """
        return forward

    def capture_vision(self, forward: Callable[..., Tensor], group: int) -> VisionForward:
        """Gives a faster twin of a tower and its connector, which takes tensors of rows and lists of lengths.

        `forward` may be given more rows than were passed, and the lengths in another form. So it may mix rows
        only through `attention` and in runs of `group`, and may read nothing else that varies by call.
        """
        return lambda rows, *inputs: forward(*inputs)
