"""The fields in which SGLang's routes take one raw prompt, or a batch."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from pydantic import Field

from foveal.engine.request import Job
from foveal.errors import Place, RequestError
from foveal.options.unknown_fields import instead
from foveal.server.protocol import types
from foveal.server.protocol.replies import new_id
from foveal.server.protocol.requests import Body, MediaFields
from foveal.server.protocol.types import Batch, Listed
from foveal.server.protocol.unsupported import OF_A_RAW_PROMPT
from foveal.server.service import Service, check_batch

_MAY_BE_LISTS_IN_ONE_PROMPT = ("input_ids", "image_data", "video_data")
_RequestId = Annotated[str, Field(max_length=1024)]  # each answer and chunk repeats it


class PromptsBody(Body, MediaFields):
    prompt_fields = ("text", "input_ids", "image_data", "video_data")
    unsupported: ClassVar = {
        **OF_A_RAW_PROMPT,
        **instead("Send image_data or video_data.", "images", "multi_modal_data"),
        **instead("Send a loaded adapter's name as lora_path.", "lora_request"),
        **instead("Nothing is stored. Send the whole prompt.", "session_params"),
    }

    text: str | Batch[str] | None = None
    input_ids: types.TokenIds | Batch[types.TokenIds] | None = None
    image_data: str | Listed[str | Listed[str] | None] | None = None
    video_data: str | Listed[str | Listed[str] | None] | None = None
    modalities: Listed[str | None] | None = None  # the data says it too
    rid: _RequestId | Batch[_RequestId] | None = None
    lora_path: str | Batch[str | None] | None = None  # the name of a loaded adapter, never a path

    @property
    def leading_field(self) -> str:
        """The one whose length is the batch's."""
        return next((name for name in self.prompt_fields if name in self.model_fields_set), "text")

    @property
    def is_batch(self) -> bool:
        if self.input_ids is not None:
            return bool(self.input_ids and isinstance(self.input_ids[0], list))
        return isinstance(getattr(self, self.leading_field), list)

    @property
    def count(self) -> int:
        return len(getattr(self, self.leading_field)) if self.is_batch else 1

    def field_behind(self, error: RequestError) -> str | None:
        names = [*(place.name for place in error.path), error.param]
        return next((f"{n}_data" for n in names if n in ("image", "video")), super().field_behind(error))

    def each(self, name: str) -> list[Any]:
        """A field's value for each prompt: in a batch, a list has one entry a prompt."""
        value = getattr(self, name)
        if not isinstance(value, list) or (name in _MAY_BE_LISTS_IN_ONE_PROMPT and not self.is_batch):
            return [value] * self.count
        if len(value) != self.count:
            raise RequestError(f"{name} has {len(value)} entries for {self.count} prompts.", name)
        return value

    def ids(self) -> list[str]:
        return [rid or new_id("") for rid in self.each("rid")]

    def jobs(self, service: Service) -> Iterator[Job]:
        """One for each prompt, without what is wanted of it."""
        if self.text is not None and self.input_ids is not None:
            raise RequestError("Send either text or input_ids.", "text")
        check_batch(self.count, self.leading_field)
        of_model = service.adapters.for_model(self.model)
        columns = map(self.each, (*self.prompt_fields, "lora_path"))
        for index, (text, ids, images, videos, name) in enumerate(zip(*columns, strict=True)):
            if name and of_model and name != self.model:
                raise RequestError("lora_path and model name different adapters.", "lora_path")
            fields = {
                "prompt": text or "",
                "prompt_token_ids": ids,
                "multi_modal_data": {"image": images or None, "video": videos or None},
            }
            adapter = service.adapters.named(name, "lora_path") if name else of_model
            place = Place(self.leading_field, index) if self.is_batch else None
            # In SGLang, a higher priority is sooner.
            yield Job(fields, None, self.prompt_options(), adapter, place, priority=-self.priority)
