"""Reads a checkpoint's tensors one at a time into a back end, and accounts for every one."""

import copy
import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from foveal.errors import CheckpointError
from foveal.layers.shard import WHOLE, Shard
from foveal.loader.dry_run import Blank
from foveal.loader.safetensors.files import Safetensor
from foveal.loader.tensors import OpenFiles, StoredByRows, StoredTensor
from foveal.lora.sites import Cut, Renames, Sites
from foveal.ops.backend import Backend, Linear, Norm, Packed, Role
from foveal.ops.coded import Matrix, as_floats
from foveal.utils.notices import notice_once

# Buffers that some exporters save, and that are computed from the config.
_DERIVED = ("rotary_emb.inv_freq", "rotary_pos_emb.inv_freq", "embeddings.position_ids")
_Made = TypeVar("_Made")


class Weights:
    """The tensors under one prefix. `weights["a"]["b"]` has those under "a.b."."""

    def __init__(
        self,
        tensors: Mapping[str, StoredTensor],
        backend: Backend,
        renames: Renames | None = None,
        *,
        bare: bool = False,
        shard: Shard = WHOLE,
        blank: bool = False,
    ) -> None:
        """`renames` maps other prefixes that a checkpoint may use to those that the model asks for.

        A `bare` checkpoint was saved from beneath a language head, and so lacks the prefix "model.".
        With `blank`, as in a dry run, every tensor comes as ones.
        """
        self.backend = backend
        self.shard = shard
        self.sites = Sites(renames or {})
        self.files = OpenFiles()
        self._prefix = ""
        self._role: Role = "plain"
        self._held = True
        self._is_blank = blank
        self._sources: dict[str, StoredTensor] = {}
        for saved, tensor in tensors.items():
            name = self.sites.canonical(f"model.{saved.removeprefix('model.')}" if bare else saved)
            if name in self._sources:
                raise CheckpointError(f"The checkpoint holds the tensor {name} twice.")
            self._sources[name] = tensor
        self._unread = {name for name in self._sources if not name.endswith(_DERIVED)}
        self._replaced: Mapping[str, Tensor] = {}
        self._made: dict[object, Any] = {}

    def __getitem__(self, name: str) -> Self:
        scope = copy.copy(self)
        scope._prefix = f"{self._prefix}{name}."
        return scope

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._sources

    def has_any(self) -> bool:
        return any(name.startswith(self._prefix) for name in self._sources)

    def tensor_names(self) -> list[str]:
        """Of the tensors under this prefix."""
        return [name.removeprefix(self._prefix) for name in self._sources if name.startswith(self._prefix)]

    def name_of(self, name: str) -> str:
        return self._prefix + name

    def new_site(self, outputs: Mapping[str, int], inputs: int) -> int:
        """Lets adapters update the named layers, which are one in the model. "" names this prefix itself."""
        named = {self.name_of(name).rstrip("."): size for name, size in outputs.items()}
        return self.sites.add(named, inputs)

    def quantized(self) -> Self:
        """The same tensors, whose linear layers take the back end's narrow format if it has one."""
        return self._in_role("quantized")

    def unquantized(self) -> Self:
        """The same tensors, whose linear layers keep the back end's full precision."""
        return self._in_role("plain")

    def of_block(self) -> Self:
        """The same tensors as those of a tower's block, whose linear layers `w8a8` rounds."""
        return self._in_role("block")

    def of_layer(self, *, held: bool) -> Self:
        """As `quantized`. The matrices of a layer that another stage holds are checked but not loaded."""
        scope = self._in_role("layer")
        scope._held = held
        return scope

    def of_sensitive(self) -> Self:
        """The same tensors of a decoder's layer, for a projection that bears rounding badly."""
        return self._in_role("sensitive") if self._role == "layer" else self

    def replacing(self, tensors: Mapping[str, Tensor]) -> Self:
        """For making the model again, with `tensors` in place of the checkpoint's."""
        scope = copy.copy(self)
        scope._replaced, scope.sites = tensors, Sites(self.sites.renames)
        return scope

    def shared(self, modules: Sequence[str], make: Callable[[], _Made]) -> _Made:
        """What `make` packs from these modules' tensors. A model that is made again takes the first one's."""
        key = tuple(self.name_of(f"{module}.") for module in modules)
        if any(name.startswith(key) for name in self._replaced):
            return make()
        if not self._replaced:
            self._made[key] = make()
        made: _Made = self._made[key]
        return made

    def shape_of(self, name: str) -> tuple[int, ...]:
        """Empty if there is no such tensor."""
        source = self._sources.get(self._prefix + name)
        return tuple(source.shape) if source else ()

    def stored(self, name: str, *shape: int, floats: bool = True) -> Tensor:
        """As the file has it, on the CPU. It maps the file, so pack it or copy it."""
        tensor = as_floats(self._matrix(name, *shape))
        if floats and not tensor.is_floating_point():
            raise CheckpointError(
                f"The tensor {self.name_of(name)} is {tensor.dtype}, but no quantization_config covers it."
            )
        return tensor

    def of_stack(self, name: str, index: int, *shape: int) -> Tensor:
        """`stored(name, *shape)[index]`, without the cost of the other entries."""
        source = self._taken(name, *shape)
        if self._is_blank or self._replaced or not isinstance(source, Safetensor) or "F" not in source.dtype:
            return self.stored(name, *shape)[index]
        return source.entry(index).read(self.files)

    def _matrix(self, name: str, *shape: int) -> Matrix:
        """A quantised one keeps its codes if the kernels can."""
        if (replaced := self._replaced.get(self._prefix + name)) is not None:
            return replaced
        source = self._taken(name, *shape)
        if self._is_blank:
            return Blank.like(source).read(self.files)
        if reason := source.reason_to_widen:
            notice_once(
                f"{reason} are widened as they load, and take as much memory as a float checkpoint's."
            )
        return source.read(self.files)

    def _taken(self, name: str, *shape: int) -> StoredTensor:
        name = self._prefix + name
        if (source := self._sources.get(name)) is None:
            raise CheckpointError(f"The checkpoint lacks the tensor {name}.")
        if tuple(source.shape) != shape:
            raise CheckpointError(
                f"The tensor {name} is {list(source.shape)}, but the config implies {list(shape)}."
            )
        self._unread.discard(name)
        self.sites.tensors[name] = source
        return source

    def table(self, name: str, rows: int, width: int) -> Callable[[Tensor], Tensor]:
        """Gives the rows of a module's weight by their numbers. It stays in its file where it can."""
        ops, source = self.backend, self._taken(f"{name}.weight", rows, width)
        read = self.shared([name], source.rows_in_file) if isinstance(source, StoredByRows) else None
        if read is not None:
            return lambda numbers: read(numbers).to(ops.device, ops.dtype)

        def packed() -> Packed:
            return ops.pack_as("plain", self.weight(f"{name}.weight", rows, width))

        return partial(ops.embed, self.shared([f"{name}.weight"], packed))

    def weight(self, name: str, outputs: int, *inputs: int) -> Matrix:
        """A linear layer's or a convolution's, as [outputs, inputs]."""
        source = self._sources.get(self.name_of(name))
        if source and source.form and len(inputs) == 1:
            return self._matrix(name, outputs, *inputs)
        return self.stored(name, outputs, *inputs).flatten(1)

    def tensor(self, name: str, *shape: int) -> Tensor:
        """On the device, in the type of activations."""
        return self.stored(name, *shape).to(self.backend.device, self.backend.dtype, copy=True)

    def float32(self, name: str, *shape: int) -> Tensor:
        """On the device."""
        return self.stored(name, *shape).to(self.backend.device, torch.float32, copy=True)

    def linear(self, name: str, outputs: int, inputs: int | Sequence[int], *, bias: bool) -> Linear:
        """`inputs` may be a convolution's kernel shape, which is flattened."""
        return self.fused({name: outputs}, inputs, bias=bias)

    def fused(self, outputs: Mapping[str, int], inputs: int | Sequence[int], *, bias: bool) -> Linear:
        """Several layers that read the same input, as one."""
        return self._linear(outputs, inputs, Cut([slice(None)] * len(outputs)), bias=bias)

    def cut(self, outputs: Mapping[str, int], inputs: int, cut: Cut, *, bias: bool) -> Linear:
        """A tensor rank's part of what `fused` gives."""
        layer = self._linear(outputs, inputs, cut, bias=bias)
        self.sites.cuts.setdefault(layer.site, cut)
        return layer

    def experts(self, read: Callable[[], Iterable[tuple[Matrix, Matrix, Matrix]]]) -> Packed:
        """Packs the gate, up and down projections that `read` takes from the tensors under "experts"."""

        def make() -> Packed:
            if self._held:
                return self.backend.pack_experts(read())
            return deque(read(), maxlen=0)  # checked, and not kept

        return self.shared(["experts"], make)

    def rms_norm(self, name: str, width: int, eps: float, offset: float = 0) -> Norm:
        """It scales by `offset` plus the stored weight."""
        weight = self.float32(f"{name}.weight", width)
        return Norm(weight + offset if offset else weight, None, eps, centered=False)

    def plain_norm(self, width: int, eps: float) -> Norm:
        """An RMSNorm that has no weight."""
        return Norm(torch.ones(width, device=self.backend.device), None, eps, centered=False)

    def layer_norm(self, name: str, width: int, eps: float) -> Norm:
        weight, bias = (self.float32(f"{name}.{part}", width) for part in ("weight", "bias"))
        return Norm(weight, bias, eps, centered=True)

    def leave_out(self, *modules: str) -> None:
        """Accounts for tensors that the model does not use: those of `modules`, or all under this prefix."""
        prefixes = tuple(self.name_of(f"{module}.") for module in modules) or self._prefix
        self._unread.difference_update([name for name in self._unread if name.startswith(prefixes)])

    def leave_out_tensors(self, names: Iterable[str]) -> None:
        self._unread.difference_update(map(self.name_of, names))

    def check_all_read(self) -> None:
        """AutoGPTQ gives every layer a bias, whose zeros change nothing."""
        spare = [self._sources[name] for name in self._unread if not self._is_bias_of_zeros(name)]
        if names := sorted(source.name for source in spare):
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            raise CheckpointError(f"The model has no place for the tensors {', '.join(names[:5])}{more}.")

    def _is_bias_of_zeros(self, name: str) -> bool:
        return name.endswith(".bias") and not as_floats(self._sources[name].read(self.files)).any()

    def _in_role(self, role: Role) -> Self:
        scope = copy.copy(self)
        scope._role = role
        return scope

    def _linear(
        self, outputs: Mapping[str, int], inputs: int | Sequence[int], cut: Cut, *, bias: bool
    ) -> Linear:
        shape = [inputs] if isinstance(inputs, int) else inputs
        site = self.new_site(outputs, math.prod(shape))
        return self.shared([*outputs], lambda: self._packed(outputs, shape, cut, site, bias=bias))

    def _packed(
        self, outputs: Mapping[str, int], shape: Sequence[int], cut: Cut, site: int, *, bias: bool
    ) -> Linear:
        parts = [self.weight(f"{name}.weight", size, *shape) for name, size in outputs.items()]
        biases = [self.tensor(f"{name}.bias", size) for name, size in outputs.items() if bias]
        if not self._held:
            self.sites.cuts[site] = None
            return Linear(None, site=site)
        parts = [part[rows, cut.inputs] for part, rows in zip(parts, cut.outputs, strict=True)]
        weight = self.backend.pack_as(self._role, *parts)
        if not bias or cut.inputs.start:  # ranks that divide the inputs sum their results
            return Linear(weight, None, site)
        own = [vector[rows] for vector, rows in zip(biases, cut.outputs, strict=True)]
        return Linear(weight, torch.cat(own), site)
