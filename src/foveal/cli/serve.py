"""`foveal serve`"""

import os
from typing import Any

import click

from foveal.cli import lora_modules
from foveal.cli.flags import EngineCommand, engine_flags
from foveal.notices import notice_once
from foveal.server.listening import listen
from foveal.server.settings import ServerSettings

_POSITIVE = click.IntRange(min=1)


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
@click.option("--host", default="127.0.0.1", help="The address to listen on.")
@click.option("--port", default=8000, type=click.IntRange(0, 65535), help="0 takes any free port.")
@click.option(
    "--api-key",
    multiple=True,
    callback=_keys,
    help="Ask clients for this bearer token (or FOVEAL_API_KEY); may be repeated.",
)
@click.option("--served-model-name", multiple=True, help="The model's name in the API; may be repeated.")
@click.option(
    "--max-num-queued-reqs",
    default=ServerSettings.max_num_queued_reqs,
    type=_POSITIVE,
    help="Requests in progress, waiting or running, beyond which the answer is 429.",
)
@click.option(
    "--max-body-bytes",
    default=ServerSettings.max_body_bytes,
    type=_POSITIVE,
    help="The largest request body.",
)
@click.option(
    "--request-memory-bytes",
    default=ServerSettings.request_memory_bytes,
    type=_POSITIVE,
    help="What all requests together may hold: half as bodies and downloads, half as pixels.",
)
@click.option("--trust-request-chat-template", is_flag=True, help="Let requests bring a chat template.")
@lora_modules.option("adapter_paths", "LoRA adapters, which requests choose by sending NAME as their model.")
@click.option(
    "--allow-runtime-lora-updating", is_flag=True, help="Let requests load and unload LoRA adapters."
)
@click.option(
    "--data-parallel-size", "-dp", default=1, type=_POSITIVE, help="Replicas of the model, on Ray Serve."
)
@click.option("--ray-address", help="Run the replicas on this Ray cluster, and not on a local one.")
@click.option("--enable-auto-tool-choice", is_flag=True, hidden=True)
@click.option("--tool-call-parser", type=click.Choice(["hermes"]), hidden=True)
@engine_flags
def serve(
    model: str,
    host: str,
    port: int,
    api_key: tuple[str, ...],
    served_model_name: tuple[str, ...],
    max_num_queued_reqs: int,
    max_body_bytes: int,
    request_memory_bytes: int,
    trust_request_chat_template: bool,
    adapter_paths: dict[str, str],
    allow_runtime_lora_updating: bool,
    data_parallel_size: int,
    ray_address: str | None,
    enable_auto_tool_choice: bool,
    tool_call_parser: str | None,
    **options: Any,
) -> None:
    """Serves a model to OpenAI, vLLM and SGLang clients, with a page to try it."""
    if enable_auto_tool_choice or tool_call_parser:
        notice_once("Tool calls are always read, in the Hermes form; they need no flag.")
    settings = ServerSettings(
        model_names=served_model_name or (model,),
        api_keys=api_key,
        max_num_queued_reqs=max_num_queued_reqs,
        max_body_bytes=max_body_bytes,
        request_memory_bytes=request_memory_bytes,
        trust_request_chat_template=trust_request_chat_template,
        lora_modules=adapter_paths,
        allow_runtime_lora_updating=allow_runtime_lora_updating,
    )
    with listen(host, port) as listener:
        if data_parallel_size > 1 or ray_address is not None:
            from foveal.cluster.serving import run_replicas

            run_replicas(model, settings, options, listener, data_parallel_size, ray_address)
            return
        from foveal.server.app import run
        from foveal.server.service import Service

        run(Service(model, settings, **options), listener)
