"""A conversation in a terminal: answers stream to stdout, and progress goes to stderr."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from foveal.batch.pdf_options import choose
from foveal.engine.generation_config import command_defaults, given_sampling
from foveal.engine.llm import LLM
from foveal.errors import MediaError, RequestError, naming
from foveal.media.formats import VIDEO_SUFFIXES, format_of_file, sniff_modality
from foveal.media.pages import DOCUMENT_FORMATS, pages_of
from foveal.options.sampling import SamplingParams
from foveal.utils.notices import escaped, logger

_DOCUMENT_URL = re.compile(r"https?://[^/?#]+/[^?#]*\.(pdf|tiff?)([?#]|$)", re.IGNORECASE)
_VIDEO_URLS = (*VIDEO_SUFFIXES, ".ts", ".mts", ".m2ts")  # in a folder, those are as often TypeScript
_NOT_SHOWN = ("logprobs", "prompt_logprobs")


def media_parts(names: Iterable[str], pages: str | None, password: str | None) -> list[dict[str, Any]]:
    """A PDF or TIFF gives an image for each chosen page. For a URL, the engine's own options choose."""
    parts = []
    for name in names:
        if os.path.isfile(path := Path(name).expanduser()) and format_of_file(path) in DOCUMENT_FORMATS:  # noqa: PTH113
            with naming(name):
                parts += [
                    {"type": "image", "image": page} for page in choose(pages_of(path, password), pages)
                ]
        elif _DOCUMENT_URL.match(name):
            parts.append({"type": "file", "file": {"file_url": name}})
        else:
            parts.append(media_part(name))
    return parts


def media_part(name: str) -> dict[str, Any]:
    """A local file is known by its content, and a URL by its ending."""
    if name.lower().startswith(("http://", "https://")):
        modality = "video" if urlsplit(name).path.lower().endswith(_VIDEO_URLS) else "image"
        return {"type": modality, modality: name}
    path = Path(name).expanduser()
    if not path.is_file():
        raise MediaError(f"{name} is not a file.")
    with naming(name):
        modality = sniff_modality(path)
    return {"type": modality, modality: path}


def llm_for_text(
    temperature: float | None,
    max_tokens: int | None,
    sampling_params: Mapping[str, Any] | None,
    options: Mapping[str, Any],
) -> tuple[LLM, SamplingParams]:
    """For a command that shows only the text of one answer."""
    given = given_sampling(sampling_params, temperature=temperature, max_tokens=max_tokens)
    if given.get("n", 1) != 1 or any(given.get(name) is not None for name in _NOT_SHOWN):
        raise RequestError("Only one answer's text is shown; run-batch gives n answers and logprobs.")
    llm, overrides = LLM(**options), options.get("override_generation_config")
    defaults = command_defaults(overrides, llm.get_tokenizer().convert_tokens_to_ids)
    return llm, replace(llm.get_default_sampling_params(), **defaults | given)


class Dialogue:
    def __init__(
        self,
        temperature: float | None,
        max_tokens: int | None,
        sampling_params: Mapping[str, Any] | None,
        system: str | None,
        **options: Any,
    ) -> None:
        self._llm, self._params = llm_for_text(temperature, max_tokens, sampling_params, options)
        self._opening: list[Mapping[str, Any]] = [{"role": "system", "content": system}] if system else []
        self._turns: list[Mapping[str, Any]] = []

    def close(self) -> None:
        self._llm.close()

    def clear(self) -> None:
        self._turns.clear()

    def ask(self, media: Sequence[Mapping[str, Any]], question: str) -> None:
        """A turn that fails or is interrupted leaves the conversation as it was."""
        turn = {"role": "user", "content": [*media, {"type": "text", "text": question}]}
        shown, tokens = "", 0
        try:
            with closing(
                self._llm.stream([*self._opening, *self._turns, turn], self._params, use_tqdm=bool(media))
            ) as outputs:
                for output in outputs:
                    answer = output.outputs[0]
                    new = answer.text if shown else answer.text.lstrip()
                    print(escaped(new), end="", flush=True)
                    shown, tokens = shown + new, tokens + len(answer.token_ids)
        finally:
            if shown:
                print()
        if answer.finish_reason == "length":
            cause = "--max-tokens" if tokens == self._params.max_tokens else "the context's end"
            logger.warning("the answer was cut off by %s.", cause)
        self._turns += [turn, {"role": "assistant", "content": shown}]
