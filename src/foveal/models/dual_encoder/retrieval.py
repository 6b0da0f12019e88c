"""These models have no turns and no control tokens, so every form of a prompt is read as plain content."""

from collections.abc import Mapping
from dataclasses import replace

from foveal.errors import RequestError
from foveal.options import checks
from foveal.prompt.conversation import text_of
from foveal.prompt.inputs import Chat, Parts, PromptOptions
from foveal.prompt.retrieval import Retrieval


class PictureOrText(Retrieval):
    def to_embed(self, prompt: object, options: PromptOptions) -> tuple[object, PromptOptions]:
        if isinstance(prompt, str):
            prompt = Parts([prompt])
        elif isinstance(prompt, Chat):
            prompt = _content_of(prompt)
        elif isinstance(prompt, Mapping) and prompt.keys() - {"cache_salt"} == {"prompt"}:
            options = replace(options, cache_salt=prompt.get("cache_salt", options.cache_salt))
            prompt = Parts([checks.text("prompt", prompt["prompt"])])
        if isinstance(prompt, Parts):
            has_picture = any(text_of(part) is None for part in prompt.content)
        else:
            has_picture = isinstance(prompt, Mapping) and _has_media(prompt.get("multi_modal_data"))
        # The tokens that begin and end a text have no place around a picture.
        return prompt, replace(options, add_special_tokens=False) if has_picture else options


def _content_of(chat: Chat) -> Parts:
    messages = checks.items("messages", chat.messages)
    if len(messages) != 1:
        raise RequestError("This model embeds one picture or one text, so send one message.", "messages")
    content = checks.mapping("a message", messages[0]).get("content")
    return Parts([content] if isinstance(content, str) else checks.items("content", content))


def _has_media(data: object) -> bool:
    given = checks.mapping("multi_modal_data", data).values()
    return any(len(each) > 0 if isinstance(each, list | tuple) else each is not None for each in given)
