"""`foveal models`, and the commands that users of Ollama try first."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import click

from foveal.cli.flags import DEFAULT_EMBEDDER, DEFAULT_MODEL
from foveal.utils.notices import escaped

_BYTES_A_PARAMETER, _OTHER_GB = 2, 1.0


class Choice(NamedTuple):
    task: str
    name: str
    billions: float  # of parameters
    is_checked: bool  # on its real weights

    @property
    def gigabytes(self) -> float:
        return self.billions * _BYTES_A_PARAMETER + _OTHER_GB

    def cells(self) -> list[str]:
        return [self.task, self.name, f"{self.gigabytes:.1f} GB", "real" if self.is_checked else "random"]


CHOICES = (
    Choice("Chat, fastest", DEFAULT_MODEL, 0.26, True),
    Choice("Chat, small", "HuggingFaceTB/SmolVLM2-500M-Video-Instruct", 0.51, True),
    Choice("Chat, tools", "Qwen/Qwen3.5-0.8B", 0.87, False),
    Choice("Chat, tools", "Qwen/Qwen3-VL-2B-Instruct", 2.13, False),
    Choice("Chat, large", "Qwen/Qwen3.5-35B-A3B", 36, False),
    Choice("Documents", "ibm-granite/granite-docling-258M", 0.26, True),
    Choice("Documents", "zai-org/GLM-OCR", 1.1, False),
    Choice("Photo search", DEFAULT_EMBEDDER, 0.38, True),
    Choice("Search, long inputs", "Qwen/Qwen3-VL-Embedding-2B", 2.13, False),
)
_INSTEAD = {
    "list": "`foveal models` lists models, and says which are downloaded.",
    "pull": "`foveal download MODEL` fetches a model.",
    "rm": "Models lie in the Hugging Face cache, from which `hf cache rm model/MODEL` removes one.",
    "run": "`foveal chat --model MODEL` holds a conversation, and `foveal ask` answers one question.",
}


@click.command()
def models() -> None:
    """Lists a few models by task, and those that are downloaded."""
    import torch

    from foveal.ops.selection import resolved_device
    from foveal.worker.memory import available_bytes

    device, downloaded = torch.device(resolved_device("auto")), dict(_downloaded())
    free = available_bytes(device) / 1e9
    rows = [["Task", "Model", "Memory", "Checked on", "Fits", "Downloaded"]]
    for choice in CHOICES:
        *cells, weights = choice.cells()
        answers = choice.gigabytes <= free, downloaded.pop(choice.name, None) is not None
        rows.append([*cells, f"{weights} weights", *("yes" if each else "no" for each in answers)])
    _print_table(rows)
    where = "the GPU's memory" if device.type == "cuda" else "memory"
    click.echo(f"\n{free:.1f} GB of {where} are free. The needs are estimates, which --quantization lowers.")
    if downloaded:
        click.echo()
        others = ([name, f"{size / 1e9:.1f} GB"] for name, size in sorted(downloaded.items()))
        _print_table([["Also downloaded", "On disk"], *others])


def pointers() -> list[click.Command]:
    def pointer(name: str, advice: str) -> click.Command:
        def refuse() -> None:
            raise click.UsageError(f"There is no command {name}. {advice}")

        settings = {"ignore_unknown_options": True, "allow_extra_args": True}
        return click.Command(name, settings, refuse, hidden=True, add_help_option=False)

    return [pointer(name, advice) for name, advice in _INSTEAD.items()]


def _downloaded() -> Iterator[tuple[str, int]]:
    """Each model in the hub's cache that has all its weights, and its size in bytes."""
    from huggingface_hub import constants, scan_cache_dir

    for repo in scan_cache_dir().repos if Path(constants.HF_HUB_CACHE).is_dir() else ():
        if repo.repo_type == "model" and any(_has_weights(each.snapshot_path) for each in repo.revisions):
            yield repo.repo_id, repo.size_on_disk


def _has_weights(folder: Path) -> bool:
    if (folder / "model.safetensors").is_file() or any(folder.rglob("*.gguf")):
        return True
    try:
        shards = json.loads((folder / "model.safetensors.index.json").read_bytes())["weight_map"].values()
    except (OSError, ValueError, LookupError):
        return False
    return all((folder / shard).is_file() for shard in set(shards))


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo(escaped("  ".join(map(str.ljust, row, widths)).rstrip()))
