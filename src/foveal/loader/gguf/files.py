"""Finds a GGUF model's files by their names."""

import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from foveal.errors import CheckpointError
from foveal.loader.checkpoint import Checkpoint
from foveal.utils.notices import notice_once

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_TYPE = re.compile(
    r"(?<![a-z0-9])(?:ud-)?(?:[it]?q\d(?:_[a-z0-9]+)*|b?fp?(?:16|32)|(?:mx|nv)fp4(?:_moe)?)(?![a-z0-9])"
)
_NO_MODEL = re.compile(r"mmproj|imatrix(?:_[a-z]+)?\.gguf$", re.IGNORECASE)
# Within a name, "MTP" marks a whole model that has kept its draft head.
_DRAFT = re.compile(r"(?:^|/)mtp[-/]|(?:^|[-./])(?:draft|dflash\d*|eagle3|dspark)[-./]", re.IGNORECASE)
_DEFAULT_TYPES = ("Q4_K_M", "Q8_0")  # llama.cpp's
_FILLERS = ("", "mmproj", "model", "ggml", "split", "i1")
_TOWER_TYPES = ("BF16", "F16", "F32", "Q8_0")  # the best first: a tower's floats all take 16 bits


class GgufFiles(NamedTuple):
    place: Checkpoint  # the folder or the repository
    decoder: Sequence[Path]  # several if it is split
    tower: Sequence[Path]
    is_its_tower: bool = True  # and not just the only one there


def gguf_files(place: Checkpoint, wanted: str | None, mmproj: str | None) -> GgufFiles:
    """They are fetched now, as the model's settings are in them. `wanted` is a file's name or its type."""
    names = sorted({_first_part(name) for name in place.listed(".gguf")})
    towers = [name for name in names if "mmproj" in _stem(name)]
    models = [name for name in names if not _NO_MODEL.search(name)]
    models = [name for name in models if not _DRAFT.search(name)] or models
    model = (place.commit and _usual_choice(place, models, wanted)) or _chosen(place, models, wanted)
    if mmproj is None:
        tower, is_certain = _tower_of(model, models, towers, is_repository=place.commit is not None)
        return GgufFiles(place, _fetched(place, model), _fetched(place, tower) if tower else [], is_certain)
    path = Path(os.path.expanduser(mmproj))  # noqa: PTH111 - Path fails on an unknown user
    if not mmproj:
        tower_files = []
    elif path.is_file():
        tower_files = _fetched(Checkpoint(str(path.parent)), path.name)
    elif path.suffix == ".gguf" and not place.has(mmproj):
        raise CheckpointError(f"mmproj: there is no file {mmproj}.")
    else:
        tower_files = _fetched(place, _chosen(place, towers, mmproj))
    return GgufFiles(place, _fetched(place, model), tower_files)


def _first_part(name: str) -> str:
    return _PART.sub(r"-00001-of-\2", name)


def _stem(name: str) -> str:
    return PurePosixPath(_PART.sub("", name)).stem.lower()


def _type_of(name: str) -> str:
    return str(["", *_TYPE.findall(_stem(name))][-1]).upper()


def _model_of(name: str) -> str:
    """Its name without the type, and without the words that many models' files have."""
    return "-".join(word for word in re.split("[-._]", _TYPE.sub("", _stem(name))) if word not in _FILLERS)


def _only(names: Sequence[str]) -> str | None:
    """Some repositories have a file both whole and split."""
    whole = [name for name in names if not _PART.search(name)] or names
    return None if whole[1:] else whole[0]


def _fitting(names: Sequence[str], wanted: str | None) -> Sequence[str]:
    """Those of this type, or else those with it as a part of their path."""
    if wanted is None:
        return names
    part = re.compile(rf"(?:^|[-./]){re.escape(wanted)}[-.]", re.IGNORECASE)
    return [name for name in names if _type_of(name) == wanted.upper()] or [*filter(part.search, names)]


def _usual_choice(place: Checkpoint, names: Sequence[str], wanted: str | None) -> str | None:
    """A repository's name means what it means to llama.cpp, which takes the first file that fits."""
    if wanted and place.has(wanted):
        return wanted
    types = [wanted] if wanted else [*_DEFAULT_TYPES, None]
    fitting = next(filter(None, (_fitting(names, each) for each in types)), ())
    if len(fitting if wanted else names) > 1:
        notice_once(f"{place.name} has several GGUF files, of which {fitting[0]} is taken.")
    return next(iter(fitting), None)


def _chosen(place: Checkpoint, names: Sequence[str], wanted: str | None) -> str:
    if wanted and place.has(wanted):
        return wanted
    fitting = _fitting(names, wanted)
    if len({*map(_model_of, fitting)}) == len({*map(_type_of, fitting)}) == 1 and (only := _only(fitting)):
        return only
    types = [_type_of(name) for name in names]
    choices = [
        kind if kind and types.count(kind) == 1 else name for kind, name in zip(types, names, strict=True)
    ]
    problem = "several GGUF files" if fitting else "no GGUF file"
    offer = f" Choose one of {', '.join(choices)}." if choices else ""
    how = f" Name it as in {place.name}:{choices[0]}." if choices and wanted is None else ""
    raise CheckpointError(f"{place.name} has {problem}{f' for {wanted!r}' if wanted else ''}.{offer}{how}")


def _tower_of(
    model: str, models: Sequence[str], towers: Sequence[str], *, is_repository: bool
) -> tuple[str | None, bool]:
    """From the model's own folder, or else from the top. It also tells whether the names agree."""

    def near(names: Sequence[str], folder: PurePosixPath) -> list[str]:
        return [name for name in names if PurePosixPath(name).parent == folder]

    def rank(name: str) -> int:
        return (*_TOWER_TYPES, _type_of(name)).index(_type_of(name))

    folder = PurePosixPath(model).parent
    folder = folder if near(towers, folder) else PurePosixPath()
    towers, others = near(towers, folder), near(models, folder)
    if own := [name for name in towers if _model_of(name) == _model_of(model)]:
        return min(own, key=rank), True
    is_alone = len({*map(_model_of, (model, *others))}) == len({*map(_model_of, towers)}) == 1
    return min(towers, key=rank, default=None) if is_alone or is_repository else None, False


def is_named_for(tower: Sequence[str | None], decoder: Sequence[str | None]) -> bool:
    """Each has its file's name, and any in its header. The tower's first must be in one of the others."""

    def plain(names: Sequence[str | None]) -> list[str]:
        models = (_model_of(re.sub(r"\.gguf$|[/ ]", "-", name) + ".gguf") for name in names if name)
        return [model.replace("-", "") for model in models if model]

    own, others = plain(tower), plain(decoder)
    return not (own and others) or any(own[0] in other for other in others)


def _fetched(place: Checkpoint, name: str) -> list[Path]:
    match = _PART.search(name)
    numbers = range(1, int(match[2]) + 1) if match else ()
    return [place.file(part) for part in [_PART.sub(rf"-{n:05}-of-\2", name) for n in numbers] or [name]]
