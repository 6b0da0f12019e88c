"""A document's files in the output folder, where no file is ever replaced."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from foveal.errors import ConfigError
from foveal.media.image import Image
from foveal.parsers.markup import DocTags, Markdown


def check_format(to: str, markup: Markdown, model: str) -> None:
    if not isinstance(markup, DocTags):
        if to != "md":
            raise ConfigError(f"{model} writes no DocTags, so it can convert only to md, and not to {to}.")
    elif to != "doctags":
        try:
            import foveal.documents.export  # noqa: F401
        except ImportError as error:
            raise ConfigError(
                f"Converting to {to} needs docling-core: pip install 'foveal[documents]'."
            ) from error


def files_of(
    path: Path, texts: Mapping[int, str], open_page: Callable[[int], Image], markup: Markdown
) -> tuple[dict[Path, bytes], dict[int, str]]:
    """A document's, in the format that its suffix names, and what went wrong with any page."""
    pictures: dict[Path, bytes] = {}
    problems: dict[int, str] = {}
    if not isinstance(markup, DocTags):
        text = "\n\n".join(filter(None, texts.values()))
    elif path.suffix == ".doctags":
        bodies = (text.removeprefix("<doctag>").removesuffix("</doctag>") for text in texts.values())
        text = "<doctag>" + "<page_break>\n".join(bodies) + "</doctag>"
    else:
        from foveal.documents.export import export

        text, pictures, problems = export(texts, open_page, path.stem, path.suffix[1:])
    # The document comes last, so that it is there only if its pictures are.
    files = {path.parent / name: data for name, data in pictures.items()}
    files[path] = f"{text}\n".encode(errors="replace")
    return files, problems


def write_files(files: Mapping[Path, bytes]) -> None:
    for file, data in files.items():
        if os.path.lexists(file) and not (file.is_file() and file.read_bytes() == data):
            raise in_the_way(file)
    for file, data in files.items():
        if not file.exists():
            _write_whole(file, data)


def in_the_way(file: Path) -> ConfigError:
    return ConfigError(
        f"{file} exists, and is not what this command would write; remove it, or choose another folder"
    )


def _write_whole(file: Path, data: bytes) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{file.name}.foveal-draft")
    with draft.open("wb") as stream:
        stream.write(data)
        stream.flush()
        os.fsync(stream.fileno())
    draft.replace(file)
