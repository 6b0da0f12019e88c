"""A model that a command loads itself."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from foveal.batch.pdf_options import with_image_limit
from foveal.cli.attachments import Medium
from foveal.cli.speaker import Message, Speaker, Words, cause_of_cut
from foveal.engine.generation_config import command_defaults
from foveal.engine.llm import LLM
from foveal.options.sampling import SamplingParams


def llm_for_text(sampling: Mapping[str, Any], options: Mapping[str, Any]) -> tuple[LLM, SamplingParams]:
    llm, overrides = LLM(**options), options.get("override_generation_config")
    defaults = command_defaults(overrides, llm.get_tokenizer().convert_tokens_to_ids)
    return llm, replace(llm.get_default_sampling_params(), **{**defaults, **sampling})


class LocalModel(Speaker):
    def __init__(self, sampling: Mapping[str, Any], options: Mapping[str, Any]) -> None:
        self._llm, self._params = llm_for_text(sampling, with_image_limit(options))
        info = self._llm._engine.info
        self.reads_documents = info.document_format is not None
        self.takes_images, self.access = "image" in info.modalities, info.access
        self.max_length = info.max_length

    def answer(
        self, messages: Sequence[Message], content: str, *, shows_progress: bool
    ) -> Generator[Words, None, None]:
        spelt, tokens = [message.spelt(Medium.part) for message in messages], 0
        reading = {"pdf": {"content": content}}
        stream = self._llm.stream(spelt, self._params, use_tqdm=shows_progress, media_io_kwargs=reading)
        with closing(stream):
            for answer in (output.outputs[0] for output in stream):
                tokens += len(answer.token_ids)
                yield Words(answer.text, cause_of_cut(answer.finish_reason, tokens, self._params.max_tokens))

    def close(self) -> None:
        self._llm.close()
