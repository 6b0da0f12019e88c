"""What the blocking and the async engine have in common."""

import os
from typing import Any

from foveal.config import EngineConfig
from foveal.engine.engine import Engine, assemble
from foveal.engine.tokenizer import PublicTokenizer
from foveal.errors import CheckpointError, EngineError
from foveal.sampling_params import SamplingParams


class BaseLLM:
    _reads_any_local_file = True  # the caller is a program on this machine

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        config = EngineConfig.from_options(model, options)
        try:
            self._parts: Engine | None = assemble(config, any_local_file=self._reads_any_local_file)
        except (AttributeError, KeyError, TypeError) as error:  # what a field of the wrong kind leads to
            raise CheckpointError(
                f"A settings file of {config.model} lacks or misstates a field: {error!r}"
            ) from error

    @property
    def _engine(self) -> Engine:
        if self._parts is None:
            raise EngineError("This engine has been closed.")
        return self._parts

    def get_tokenizer(self) -> PublicTokenizer:
        return PublicTokenizer(self._engine.planner)

    def get_default_sampling_params(self) -> SamplingParams:
        """The model's generation config, which a request gets if it passes no parameters."""
        return self._engine.default_params.clone()
