"""`foveal serve`"""

import os
from dataclasses import fields
from typing import Any

import click

from foveal.cli.allocator import tune_allocator
from foveal.cli.flags import EngineCommand, engine_flags, flag, flags, lora_flag, replica_flags
from foveal.notices import notice_once
from foveal.server.listening import listen
from foveal.server.settings import ServerSettings


def _keys(_: click.Context, __: click.Parameter, keys: tuple[str, ...]) -> tuple[str, ...]:
    """click would split the variable at spaces, and take an empty one for no key."""
    source = "--api-key"
    if not keys and (key := os.environ.get(source := "FOVEAL_API_KEY")) is not None:
        keys = (key,)
    if not all(key.strip() for key in keys):  # most likely an unset variable in a script
        raise click.UsageError(f"{source} is empty.")
    return keys


@click.command(cls=EngineCommand, context_settings={"show_default": True})
@click.argument("model")
@click.option("--host", default="127.0.0.1", help="Listen on this address.")
@click.option("--port", default=8000, type=click.IntRange(0, 65535), help="Listen on this port; 0 takes any.")
@click.option(
    "--api-key",
    "api_keys",
    multiple=True,
    metavar="KEY ...",
    callback=_keys,
    help="Ask clients for one of these bearer tokens. Without the flag, FOVEAL_API_KEY is read.",
)
@click.option("--served-model-name", "model_names", multiple=True, help="Give the model these names.")
@flags(*(flag(option, option.default) for option in ServerSettings._options.values()))
@lora_flag
@replica_flags
@click.option("--enable-auto-tool-choice", is_flag=True, hidden=True)
@engine_flags
def serve(
    model: str, host: str, port: int, data_parallel_size: int, ray_address: str | None, **options: Any
) -> None:
    """Serves a model to OpenAI, vLLM and SGLang clients, with a page to try it."""
    if options.pop("enable_auto_tool_choice"):
        notice_once("Tool calls are always read; they need no flag.")
    options["model_names"] = options["model_names"] or (model,)
    settings = ServerSettings(**{field.name: options.pop(field.name) for field in fields(ServerSettings)})
    tune_allocator(options.get("dtype"))
    with listen(host, port) as listener:
        if data_parallel_size > 1 or ray_address is not None:
            from foveal.cluster.serving import run_replicas

            run_replicas(model, settings, options, listener, data_parallel_size, ray_address)
            return
        from foveal.server.app import run
        from foveal.server.service import Service

        run(Service(model, settings, **options), listener)
