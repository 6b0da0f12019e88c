"""What `/v1/convert` takes: a `file` part's fields, and the options of `foveal convert`."""

from pathlib import PureWindowsPath
from typing import Annotated, Literal

from pydantic import Field

from foveal.documents import MAX_TOKENS
from foveal.documents.document import Format
from foveal.documents.margins import Headers
from foveal.options.sampling import SamplingParams
from foveal.options.unknown_fields import Unsupported, instead
from foveal.prompt.files import take_file
from foveal.server.protocol import types
from foveal.server.protocol.requests import Body
from foveal.server.protocol.unsupported import limits_other_than


class ConvertBody(Body):
    prompt_fields = ("file_data", "file_url")
    unsupported = {  # noqa: RUF012
        **dict.fromkeys(SamplingParams._options, Unsupported("Pages are read greedily.", (0,))),
        **limits_other_than("max_tokens"),
        **instead("Send pages and password beside the file.", "media_io_kwargs"),
        **instead("The reader chooses how closely to look.", "detail", "mm_processor_kwargs"),
        **instead("Send its fields beside the others.", "file", "extra_body"),
        **instead("No files are stored. Send file_data or file_url.", "file_id"),
    }

    file_data: str | None = Field(None, description="The file as a data: URL or as bare base64.")
    file_url: str | None = Field(None, description="In place of file_data: an http:, https: or file: URL.")
    filename: str | None = Field(None, max_length=255, description="It names the document and its pictures.")
    pages: str | None = Field(None, description="As in 1-3,7,9-.")
    password: str | None = None
    to: Format = "md"
    text_source: Literal["auto", "model"] = "auto"
    headers: Headers = "auto"
    prompt: Annotated[str, Field(pattern=r"\S")] | None = None
    max_tokens: types.Positive = Field(MAX_TOKENS, description="For each page.")
    stream: bool = True
    cache_salt: types.Salt | None = None
    priority: types.Priority = 0

    @property
    def name(self) -> str:
        """Without a suffix, and without the folders of any system."""
        return PureWindowsPath(self.filename or "").stem or "document"

    def source(self) -> object:
        return take_file(self.model_dump(include=set(self.prompt_fields), exclude_none=True)).source
