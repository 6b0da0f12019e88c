"""An OpenAI-compatible server as an engine under test."""

import base64
import json
import time
import urllib.error
import urllib.request
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from foveal.bench.workloads import Question, Timing
from foveal.errors import ConfigError
from foveal.media.errors import excerpt

_PATIENCE_SECONDS = 3600


class Peer:
    def __init__(self, url: str) -> None:
        if not url.startswith(("http://", "https://")):
            raise ConfigError(f"--peer takes an http or https URL, not {url!r}.")
        self._url = url.rstrip("/").removesuffix("/v1") + "/v1"
        # A proxy would be timed too.
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with self._opener.open(f"{self._url}/models", timeout=30) as response:
                self._model = json.load(response)["data"][0]["id"]
        except (OSError, ValueError, LookupError) as error:
            raise ConfigError(f"{url} did not list its models: {_cause(error)}") from None

    def ask(self, questions: Sequence[Question]) -> Timing:
        bodies, start = list(map(self._body, questions)), time.perf_counter()
        with ThreadPoolExecutor(len(bodies)) as pool:
            timings = list(pool.map(self._stream, bodies, questions))
        first, last = min(t.first_token for t in timings), max(t.last_token for t in timings)
        return Timing(
            first - start, last - start, timings[0].prompt_tokens, tokens=sum(t.tokens for t in timings)
        )

    def _body(self, question: Question) -> bytes:
        parts = []
        if question.image:
            kind = "png" if question.image.startswith(b"\x89PNG") else "jpeg"
            parts.append(_media_part("image", kind, [question.image]))
        if question.frames:
            parts.append(_media_part("video", "jpeg", question.frames))
        body = {
            "model": self._model,
            "messages": [{"role": "user", "content": [*parts, {"type": "text", "text": question.text}]}],
            "temperature": 0,
            "max_tokens": question.tokens,
            "ignore_eos": not question.may_end,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        return json.dumps(body).encode()

    def _stream(self, body: bytes, question: Question) -> Timing:
        request = urllib.request.Request(
            f"{self._url}/chat/completions", body, {"Content-Type": "application/json"}
        )
        arrivals, usage = [], dict[str, int]()
        try:
            with self._opener.open(request, timeout=_PATIENCE_SECONDS) as response:
                for chunk in (json.loads(line[5:]) for line in response if line.startswith(b"data: {")):
                    if "error" in chunk:
                        raise ConfigError(f"{self._url} failed: {excerpt(json.dumps(chunk['error']), 500)}")
                    usage = chunk.get("usage") or usage
                    if any(map(_has_token, chunk.get("choices", ()))):
                        arrivals.append(time.perf_counter())
        except OSError as error:
            raise ConfigError(f"{self._url} failed: {_cause(error)}") from None
        if not (
            arrivals and usage and (question.may_end or usage.get("completion_tokens") == question.tokens)
        ):
            raise ConfigError(f"{self._url} was asked for {question.tokens} tokens, but reported {usage}.")
        return Timing(arrivals[0], arrivals[-1], usage["prompt_tokens"], tokens=usage["completion_tokens"])


def _has_token(choice: dict[str, Any]) -> bool:
    texts = map(choice["delta"].get, ("content", "reasoning", "reasoning_content"))
    return any(texts) or bool(choice.get("finish_reason"))


def _cause(error: Exception) -> str:
    """A refusal's reason is in its body."""
    if isinstance(error, urllib.error.HTTPError):
        with suppress(OSError), error:
            return f"{error}: {excerpt(error.read(4096).decode(errors='replace'), 500)}"
    return str(error)


def _media_part(modality: str, kind: str, files: Sequence[bytes]) -> dict[str, Any]:
    data = ",".join(base64.b64encode(file).decode() for file in files)
    return {"type": f"{modality}_url", f"{modality}_url": {"url": f"data:{modality}/{kind};base64,{data}"}}
