"""`foveal download`"""

from typing import Any

import click

from foveal.cli.flags import flag, flags
from foveal.core.lora import ADAPTER_SETTINGS, ADAPTER_TENSORS
from foveal.options.engine import EngineConfig


@click.command()
@click.argument("model")
@flags(*(flag(EngineConfig._options[name]) for name in ("revision", "tokenizer", "mmproj")))
def download(model: str, **options: Any) -> None:
    """Fetches all that a model or an adapter needs, for use with HF_HUB_OFFLINE=1. It prints the folder."""
    from foveal.engine.pooler import published_pooling
    from foveal.loader.entry import open_checkpoint
    from foveal.models.registry import family_of
    from foveal.tokenizer.tokenizer import Tokenizer
    from foveal.worker.heads import HeadSet

    checkpoint = open_checkpoint(EngineConfig.from_options(model, options))
    if checkpoint.has(ADAPTER_SETTINGS) and not checkpoint.has("config.json"):
        checkpoint.file(ADAPTER_TENSORS)
    else:  # what would stop it from loading is found before the weights come
        family_of(checkpoint, HeadSet({}, checkpoint).architectures).processor(checkpoint)
        Tokenizer(checkpoint.vocabulary)
        published_pooling(checkpoint, None)
        checkpoint.weight_files()
    click.echo(checkpoint.folder)
