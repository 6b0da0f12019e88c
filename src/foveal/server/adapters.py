"""The LoRA adapters that a server offers, each under a name that requests send as their model."""

from collections.abc import Collection

from foveal.core.lora import Adapter, LoRARequest
from foveal.engine.aio.async_llm import AsyncLLM
from foveal.errors import RequestError
from foveal.options import checks
from foveal.server.protocol.wire import Refusal


class ServedAdapters:
    """Each stays as it was read, whatever becomes of its files, and so does one that a request holds."""

    def __init__(self, llm: AsyncLLM, model_names: Collection[str]) -> None:
        self._llm, self._model_names = llm, model_names
        self.by_name: dict[str, Adapter] = {}

    def read(self, name: str, path: str) -> Adapter:
        """Slow, and changes nothing that requests see."""
        if not checks.text("lora_name", name).strip() or name in self._model_names:
            checks.refuse("lora_name", "a name other than the model's own", name)
        if "\0" in checks.text("lora_path", path):
            checks.refuse("lora_path", "a folder or a hub name", path)
        try:
            return self._llm.load_lora(LoRARequest(name, 1, path))
        except RequestError as error:
            error.param = "lora_path"
            raise

    def withdraw(self, name: str) -> None:
        if self.by_name.pop(name, None) is None:
            raise _not_loaded(name, "lora_name")

    def named(self, name: str, field: str) -> Adapter:
        if (adapter := self.by_name.get(name)) is None:
            raise _not_loaded(name, field)
        return adapter

    def for_model(self, model: str | None) -> Adapter | None:
        """None for the base model."""
        if not model or model in self._model_names:
            return None
        if (adapter := self.by_name.get(model)) is None:
            served = next(iter(self._model_names))
            raise Refusal(404, f"The model {model!r:.200} is not served here; {served!r} is.", "model")
        return adapter


def _not_loaded(name: str, field: str) -> Refusal:
    return Refusal(404, f"{field}: no adapter is loaded under the name {name!r:.200}.", field)
