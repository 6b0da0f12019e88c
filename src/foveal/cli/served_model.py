"""A model on a server that speaks OpenAI's protocol."""

import base64
import io
import json
import ssl
import sys
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary

import httpx
import PIL.Image

from foveal.batch.pdf_options import pdf_options, with_image_limit
from foveal.cli.attachments import Medium
from foveal.cli.speaker import Message, Speaker, Words, cause_of_cut
from foveal.engine.generation_config import COMMAND_MAX_TOKENS
from foveal.errors import ConfigError, EngineError, PromptTooLongError, RequestError
from foveal.media.errors import excerpt
from foveal.media.formats import format_of_file
from foveal.media.pages import Page
from foveal.media.pixels import WHITE
from foveal.media.sources import MediaAccess
from foveal.utils.notices import escaped, notice_once

_PATIENCE_SECONDS = 10  # for all but an answer, which may wait its turn
_USUAL_BODY_BYTES = 2**30  # for a server that does not state its limit


class ServedModel(Speaker):
    def __init__(
        self, url: str, api_key: str | None, sampling: Mapping[str, Any], options: Mapping[str, Any]
    ) -> None:
        self._client = _client(url, api_key)
        self._where = str(self._client.base_url.copy_with(userinfo=b"")).rstrip("/")
        try:
            card = self._card(options["model"])
        except BaseException:
            self.close()
            raise
        self.reads_documents = card.get("document_prompt") is not None
        self.takes_images = "image" in card.get("input_modalities", ["image"])
        self.access = MediaAccess(any_local_file=True)
        self.max_length = card.get("max_model_len")
        self._max_body_bytes: int = card.get("max_body_bytes") or _USUAL_BODY_BYTES
        self._options = with_image_limit(options) if card.get("owned_by") == "foveal" else options
        self._fields = {
            "model": card["id"],
            "temperature": 0.0,
            "max_tokens": None if self.reads_documents else COMMAND_MAX_TOKENS,
            **_in_openais_words(sampling),
            "mm_processor_kwargs": options.get("mm_processor_kwargs"),
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        self._parts = WeakKeyDictionary[Medium, dict[str, object]]()  # Each turn sends them again.

    def close(self) -> None:
        self._client.close()

    def answer(
        self,
        messages: Sequence[Message],
        content: str,
        *,
        shows_progress: bool,  # A server reports none.
    ) -> Generator[Words, None, None]:
        body, finish_reason, tokens = self._body(messages, content), None, None
        timeout, headers = (
            httpx.Timeout(None, connect=_PATIENCE_SECONDS),
            {"Content-Type": "application/json"},
        )
        with (
            self._reaching(),
            self._client.stream(
                "POST", "chat/completions", content=body, headers=headers, timeout=timeout
            ) as response,
        ):
            for chunk in self._chunks(self._checked(response)):
                for number, report in enumerate(chunk.get("media", ()), 1):
                    for note in report["notes"]:
                        notice_once(f"{report['modality']} {number}: {note}.")
                tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
                for choice in chunk.get("choices") or ():
                    delta, finish_reason = choice["delta"], choice.get("finish_reason") or finish_reason
                    thought = delta.get("reasoning") or delta.get("reasoning_content") or ""
                    print(escaped(thought), end="", file=sys.stderr, flush=True)
                    yield Words(delta.get("content") or "")
        if finish_reason is None:
            raise EngineError(f"{self._where} broke off before the answer ended.")
        yield Words("", cause_of_cut(finish_reason, tokens, self._fields["max_tokens"]))

    def _card(self, model: str | None) -> dict[str, Any]:
        with self._reaching():
            listed = self._checked(self._client.get("models")).json()["data"]
            cards = {card["id"]: card for card in listed}
            if model is not None and model not in cards:
                raise ConfigError(f"{self._where} serves {excerpt(', '.join(cards), 300)}, and not {model}.")
            return dict(cards[model] if model else listed[0])

    def _body(self, messages: Sequence[Message], content: str) -> bytes:
        reading = dict(self._options.get("media_io_kwargs") or {})
        reading.pop("pdf", None)  # Local documents are opened here, so their password stays here too.
        if any(isinstance(p, Medium) and p.kind == "file" for each in messages for p in each.pieces):
            reading["pdf"] = {**pdf_options(self._options), "content": content}
        spelt = [message.spelt(self._part) for message in messages]
        fields = {**self._fields, "messages": spelt, "media_io_kwargs": reading or None}
        body = json.dumps({name: value for name, value in fields.items() if value is not None}).encode()
        self._check_size(len(body))
        return body

    def _check_size(self, size: int) -> None:
        """A refusal during the upload would look like a lost connection."""
        if size > self._max_body_bytes:
            raise PromptTooLongError(
                f"The request takes at least {size:,} bytes, and {self._where} accepts "
                f"{self._max_body_bytes:,} (--max-body-bytes)."
            )

    def _part(self, medium: Medium) -> dict[str, object]:
        if medium.kind == "file":
            return medium.part()
        if medium not in self._parts:
            kind = f"{medium.kind}_url"
            self._parts[medium] = {"type": kind, kind: {"url": self._url_of(medium)}}
        return self._parts[medium]

    def _url_of(self, medium: Medium) -> str:
        if isinstance(source := medium.source, str):
            return source
        if isinstance(source, Page):
            image, file = source.open(self.access, WHITE), io.BytesIO()
            for note in image.notes:
                notice_once(f"page {source.number}: {note}.")
            PIL.Image.fromarray(image.decode()).save(file, "PNG", compress_level=1)
            name, data = "PNG", file.getvalue()
        else:
            name = format_of_file(source) or ""
            self._check_size(source.stat().st_size)
            data = source.read_bytes()
        return f"data:{medium.kind}/{name.partition('/')[0].lower()};base64,{base64.b64encode(data).decode()}"

    def _chunks(self, response: httpx.Response) -> Iterator[dict[str, Any]]:
        # httpx's own lines would also end at U+2028, which JSON leaves unescaped.
        unfinished = b""
        for data in response.iter_bytes():
            *lines, unfinished = (unfinished + data).split(b"\n")
            for line in lines:
                if line.startswith(b"data:") and (payload := line[5:].strip()) != b"[DONE]":
                    if "error" in (chunk := json.loads(payload)):
                        raise EngineError(f"{self._where} failed: {excerpt(chunk['error']['message'], 1000)}")
                    yield chunk

    def _checked(self, response: httpx.Response) -> httpx.Response:
        if response.is_success:
            return response
        if response.status_code == httpx.codes.UNAUTHORIZED:
            raise ConfigError(f"{self._where} needs one of its keys, in FOVEAL_API_KEY or --api-key.")
        message = f"{self._where} answered {response.status_code} {response.reason_phrase}."
        with suppress(ValueError, LookupError, TypeError):  # A proxy's error may not be JSON.
            message = excerpt(json.loads(response.read())["error"]["message"], 2000)
        is_too_long = response.status_code == httpx.codes.REQUEST_ENTITY_TOO_LARGE
        raise (PromptTooLongError if is_too_long or "context length" in message else RequestError)(message)

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except httpx.RequestError as error:
            advice = " `foveal serve MODEL` starts a server." * isinstance(error, httpx.ConnectError)
            raise EngineError(f"The connection to {self._where} failed ({error}).{advice}") from None
        except (json.JSONDecodeError, LookupError, TypeError):
            raise EngineError(f"{self._where} does not answer as an OpenAI-compatible server does.") from None


def _client(url: str, api_key: str | None) -> httpx.Client:
    if not url.lower().startswith(("http://", "https://")):
        raise ConfigError("--url takes an http or https URL, such as http://localhost:8000.")
    if not (api_key := (api_key or "").strip()).isascii() or not api_key.isprintable():
        # httpx's own error would show the key.
        raise ConfigError("The API key has a character that a header cannot hold.")
    try:
        return httpx.Client(
            base_url=url.rstrip("/").removesuffix("/v1") + "/v1/",
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=_PATIENCE_SECONDS,
            verify=ssl.create_default_context(),
            trust_env=False,  # A proxy would get the files that are meant for localhost.
        )
    except httpx.InvalidURL:
        raise ConfigError("--url is not a valid URL.") from None


def _in_openais_words(sampling: Mapping[str, Any]) -> dict[str, Any]:
    """Other servers would pass over `structured_outputs` in silence."""
    fields = dict(sampling)
    match fields.get("structured_outputs"):
        case {"json": dict(schema), **rest} if not rest:
            del fields["structured_outputs"]
            named = {"name": "answer", "schema": schema}
            fields["response_format"] = {"type": "json_schema", "json_schema": named}
    if isinstance(prediction := fields.get("prediction"), str):
        fields["prediction"] = {"type": "content", "content": prediction}
    return fields
