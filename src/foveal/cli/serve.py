"""`foveal serve`"""

import logging
import os
from dataclasses import fields
from ipaddress import ip_address
from typing import TYPE_CHECKING, Any

import click

from foveal.cli.allocator import tune_allocator
from foveal.cli.config_file import config_flag
from foveal.cli.flags import EngineCommand, engine_flags, flag, flags, lora_flag, parsed_json, replica_flags
from foveal.errors import ConfigError
from foveal.server.listening import listen, resolved, tls_context
from foveal.server.settings import ServerSettings
from foveal.utils.notices import access_logger, notice_once, stages

if TYPE_CHECKING:
    import asyncio
    from contextlib import AbstractContextManager

    from starlette.types import ASGIApp

_CHATTY = ("trace", "debug", "info")


def _keys(_: click.Context, __: click.Parameter, keys: tuple[str, ...]) -> tuple[str, ...]:
    """click would split the variable at spaces, and take an empty one for no key."""
    source = "--api-key"
    if not keys and (key := os.environ.get(source := "FOVEAL_API_KEY")) is not None:
        keys = (key,)
    if not all(key.strip() for key in keys):  # most likely an unset variable in a script
        raise click.UsageError(f"{source} is empty.")
    return keys


def _listed(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> tuple[str, ...]:
    """vLLM takes them as one JSON list."""
    lists = (parsed_json(text) if text.lstrip().startswith("[") else text.split(",") for text in given)
    return tuple(str(name).strip() for names in lists for name in names)


def _check_keyless(settings: ServerSettings, address: str, needs_key: bool) -> None:
    remedy = "Set FOVEAL_API_KEY, or pass --api-key."
    if needs_key:
        raise ConfigError(f"This server needs a key (--require-api-key). {remedy}")
    if not ip_address(address).is_loopback:
        if settings.allow_runtime_lora_updating:
            raise ConfigError(f"--allow-runtime-lora-updating needs a key on {address}. {remedy}")
        notice_once(f"Anyone who can reach {address} may use this server. {remedy}")


@click.command(cls=EngineCommand, context_settings={"show_default": True})
@click.argument("model")
@config_flag
@click.option("--host", default="127.0.0.1", help="Listen on this address.")
@click.option("--port", default=8000, type=click.IntRange(0, 65535), help="Listen on this port; 0 takes any.")
@click.option(
    "--api-key",
    "api_keys",
    multiple=True,
    metavar="KEY ...",
    callback=_keys,
    help="Ask clients for one of these keys. Without the flag, FOVEAL_API_KEY is read.",
)
@click.option("--require-api-key", is_flag=True, help="Do not start without a key.")
@click.option("--served-model-name", "model_names", multiple=True, help="Give the model these names.")
@click.option(
    "--allowed-origins",
    multiple=True,
    metavar="JSON_LIST",
    callback=_listed,
    help='Let pages from these origins call the server, as in ["https://app.example.com"].',
)
@click.option(
    "--allowed-hosts",
    multiple=True,
    metavar="NAME ...",
    callback=_listed,
    help="Answer to these names in the header Host, beside addresses and localhost; * takes any.",
)
@flags(*(flag(option, option.default) for option in ServerSettings._options.values()))
@lora_flag
@replica_flags
@click.option("--enable-auto-tool-choice", is_flag=True, hidden=True)
@engine_flags
def serve(
    model: str, host: str, port: int, data_parallel_size: int, ray_address: str | None, **options: Any
) -> None:
    """Serves a model to OpenAI, Anthropic, vLLM and SGLang clients, with a page to try it."""
    if options.pop("enable_auto_tool_choice"):
        notice_once("Tool calls are always read; they need no flag.")
    needs_key = options.pop("require_api_key")
    options["model_names"] = options["model_names"] or (model,)
    settings = ServerSettings(**{field.name: options.pop(field.name) for field in fields(ServerSettings)})
    tune_allocator(options.get("dtype"))
    tls_context(settings.ssl_certfile, settings.ssl_keyfile)  # A bad one is refused before the port opens.
    has_replicas = data_parallel_size > 1 or ray_address is not None

    def load(loop: "asyncio.AbstractEventLoop") -> "AbstractContextManager[ASGIApp]":
        if has_replicas:
            from foveal.cluster.serving import loaded_replicas

            own_port = listener.getsockname()[1]
            return loaded_replicas(model, settings, options, own_port, data_parallel_size, ray_address, loop)
        from foveal.server.app import loaded

        return loaded(model, settings, options)

    if not settings.api_keys:
        _check_keyless(settings, resolved(host, port)[1][0], needs_key)
    with listen(host, port) as listener:
        from foveal.server.running import run

        is_quiet = settings.disable_uvicorn_access_log or settings.uvicorn_log_level not in _CHATTY
        access_logger.setLevel(logging.WARNING if is_quiet else logging.NOTSET)
        stages.setLevel(logging.DEBUG)
        run(load, settings, listener, owns_process=not has_replicas)
