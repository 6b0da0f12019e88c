"""`foveal download`"""

from typing import Any

import click

from foveal.cli.flags import flag, flags
from foveal.core.lora import ADAPTER_SETTINGS, ADAPTER_TENSORS
from foveal.options.engine import EngineConfig
from foveal.utils.notices import escaped


@click.command()
@click.argument("model")
@flags(*(flag(EngineConfig._options[name]) for name in ("revision", "tokenizer", "mmproj")))
def download(model: str, **options: Any) -> None:
    """Fetches all that a model or an adapter needs, or updates the cached copy. It prints the folder."""
    from foveal.engine.pooler import published_pooling
    from foveal.loader.entry import open_checkpoint
    from foveal.loader.hub import checking_for_updates
    from foveal.models.registry import family_of, gguf_layouts
    from foveal.tokenizer.tokenizer import Tokenizer
    from foveal.worker.heads import HeadSet

    with checking_for_updates():
        checkpoint = open_checkpoint(EngineConfig.from_options(model, options), gguf_layouts)
        if checkpoint.has(ADAPTER_SETTINGS) and not checkpoint.has("config.json"):
            checkpoint.file(ADAPTER_TENSORS)
        else:  # what would stop it from loading is found before the weights come
            family = family_of(checkpoint, HeadSet({}, checkpoint).architectures)
            family.processor(checkpoint)
            Tokenizer(checkpoint.vocabulary)
            published_pooling(checkpoint, family, None)
            checkpoint.weight_files()
    click.echo(escaped(str(checkpoint.folder)))
