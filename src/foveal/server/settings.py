"""The server's own options, beside the engine's."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from foveal.options import checks
from foveal.options.base import Options, Positive, Text
from foveal.options.engine import REQUEST_MEMORY_BYTES

# The first step of a prefix must differ from those of the routes, as it may or may not have been taken off.
_PREFIX = re.compile(r"(?!/(v1|page|health|metrics|version)(/|$))(/\w[\w.~-]*)*/?", re.ASCII)
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+")
_HOST = re.compile(r"\*|(\*\.)?[\w-]+(\.[\w-]+)*", re.ASCII)


@dataclass(frozen=True)
class ServerSettings(Options):
    _is_config = True

    model_names: tuple[str, ...]  # replies carry the first
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    max_num_queued_reqs: Annotated[Positive, "Answer 429 beyond this many waiting or running requests."] = 512
    max_body_bytes: Annotated[Positive, "Refuse a request whose body is larger."] = 128 * 2**20
    request_memory_bytes: Annotated[
        Positive, "All requests together may hold this much: half as bodies and downloads, half as pixels."
    ] = REQUEST_MEMORY_BYTES
    shutdown_timeout: Annotated[
        float, Field(ge=0), "After SIGTERM or Ctrl-C, drop the requests that take longer than these seconds."
    ] = 60.0
    allowed_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()
    root_path: Annotated[Text | None, "Serve under this prefix too, as a reverse proxy does."] = None
    ssl_certfile: Annotated[Text | None, "Speak HTTPS, with the certificate chain in this file."] = None
    ssl_keyfile: Annotated[Text | None, "Take the certificate's key from this file."] = None
    uvicorn_log_level: Annotated[
        Literal["trace", "debug", "info", "warning", "error", "critical"],
        "Above info, requests are not logged. Below it, uvicorn's own lines are too.",
    ] = "info"
    disable_uvicorn_access_log: Annotated[bool, "Log no line for each request."] = False
    disable_access_log_for_endpoints: Annotated[
        Text | None, "Log no line for these routes, as in /health,/metrics."
    ] = None
    trust_request_chat_template: Annotated[bool, "Let requests bring a chat template."] = False
    lora_modules: Mapping[str, str] = field(default_factory=dict)  # a path for each name
    allow_runtime_lora_updating: Annotated[bool, "Let requests load and unload LoRA adapters."] = False

    @property
    def prefix(self) -> str:
        """`root_path` without its last slash, or empty."""
        return (self.root_path or "").rstrip("/")

    def _check(self) -> None:
        super()._check()
        if not _PREFIX.fullmatch(self.root_path or ""):
            checks.refuse("root_path", "a path such as /foveal, which begins no route", self.root_path)
        if not re.fullmatch(r"( */[^,]*(,|$))*", quiet := self.disable_access_log_for_endpoints or ""):
            checks.refuse(
                "disable_access_log_for_endpoints", "routes with commas between, as /health,/metrics", quiet
            )
        for host in self.allowed_hosts:
            if not _HOST.fullmatch(host):
                checks.refuse(
                    "allowed_hosts", "*, or names as example.com or *.example.com, with no port", host
                )
        for origin in self.allowed_origins:
            if not _ORIGIN.fullmatch(origin):
                checks.refuse(
                    "allowed_origins",
                    "* or as https://app.example.com, in lower case and with no path",
                    origin,
                )
