"""Where a checkpoint's tensors lie in its files. The several of a quantised matrix count as one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from foveal.errors import CheckpointError
from foveal.loader.safetensors.encodings import Encoding
from foveal.ops.coded import Form, Matrix


class Safetensor(NamedTuple):
    path: Path
    name: str
    shape: Sequence[int]
    dtype: str = ""  # as safetensors names it
    encoding: Encoding | None = None
    parts: Mapping[str, "Safetensor"] | None = None  # by their role in the encoding

    @property
    def form(self) -> Form | None:
        return self.encoding.form if self.encoding and not self.reason_to_widen else None

    @property
    def reason_to_widen(self) -> str | None:
        return self.encoding.reason_to_widen if self.encoding else None

    def read(self, locate: Callable[[Path], Path] = Path) -> Matrix:
        """The file is opened for each tensor: mapped pages count as resident until their mapping goes."""
        if self.encoding and self.parts:
            tensors: dict[str, Any] = {role: part.read(locate) for role, part in self.parts.items()}
            return self.encoding.unpack(tensors)
        with _opened(locate(self.path), "pt") as file:
            tensor: Matrix = file.get_tensor(self.name)
        return tensor


def sources_in(path: Path) -> list[Safetensor]:
    # PyTorch's mapping is writable, so the system refuses it for a file larger than the memory.
    with _opened(path, "numpy") as file:
        slices = ((name, file.get_slice(name)) for name in file.keys())  # noqa: SIM118 - not a dict
        return [Safetensor(path, name, each.get_shape(), each.get_dtype()) for name, each in slices]


def small_list(source: Safetensor) -> list[int]:
    with _opened(source.path, "numpy") as file:
        values: list[int] = file.get_tensor(source.name).tolist()
    return values


@contextmanager
def _opened(path: Path, framework: str) -> Iterator[Any]:
    try:
        with safe_open(path, framework) as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is damaged or cut short: {error}") from error
