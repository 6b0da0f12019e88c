"""The prompts that Qwen3-VL-Embedding and Qwen3-VL-Reranker were trained on. Their words are a format."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace

from foveal.errors import Place, RequestError
from foveal.options import checks
from foveal.prompt.chat_template import ChatOptions
from foveal.prompt.inputs import Chat, Parts, PromptOptions

EMBEDDING_INSTRUCTION = "Represent the user's input."
_RANKING_INSTRUCTION = "Given a search query, retrieve relevant candidates that answer the query."
_JUDGE = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".'
)
_NOTHING = "NULL"
_TURN = "<|im_start|>"


def to_embed(prompt: object, options: PromptOptions, instruction: str) -> tuple[object, PromptOptions]:
    """As a user's turn after an instruction, up to the answer's start. The tokenizer adds an end token."""
    if options.add_special_tokens is None:
        options = replace(options, add_special_tokens=True)
    if isinstance(prompt, Parts):
        prompt = Chat([{"role": "user", "content": prompt.content}], places=[None])
    if not isinstance(prompt, Chat):
        before = f"{_TURN}system\n{_punctuated(instruction)}<|im_end|>\n{_TURN}user\n"
        return prompt, replace(options, frame=(before, _NOTHING, f"<|im_end|>\n{_TURN}assistant\n"))
    messages = list(checks.items("messages", prompt.messages))
    places = list(prompt.places or (Place("messages", index) for index in range(len(messages))))
    match messages[:1]:
        case [{"role": "system" | "developer", "content": str(own) | [{"text": str(own)}]} as first]:
            messages[0] = {**first, "content": _punctuated(own)}
        case [{"role": "system" | "developer"}] | []:
            pass
        case _:
            messages, places = (
                [{"role": "system", "content": _punctuated(instruction)}, *messages],
                [None, *places],
            )
    chat = replace(prompt.options, add_generation_prompt=not prompt.options.continue_final_message)
    return Chat(messages, chat, places), options


def to_score(queries: object, documents: object, instruction: object = None) -> list[Chat]:
    """One query for all the documents, or one for each. It comes first, so the prefix cache shares it."""
    task = _RANKING_INSTRUCTION if instruction is None else checks.text("instruction", instruction)
    asked, given = _each("query", queries), _each("documents", documents)
    if len(asked) not in (1, len(given)):
        raise RequestError(
            f"There are {len(asked)} queries for {len(given)} documents; send 1, or one each.", "query"
        )
    contents = [
        [f"<Instruct>: {task}<Query>:", *query, "\n<Document>:", *document]
        for query, document in zip(asked * (len(given) // len(asked)), given, strict=True)
    ]
    system = {"role": "system", "content": _JUDGE}
    return [
        Chat([system, {"role": "user", "content": each}], ChatOptions(), [None, None]) for each in contents
    ]


def _each(name: str, given: object) -> list[Sequence[object]]:
    items = given if isinstance(given, list | tuple) else [given]
    if not items:
        raise RequestError(f"{name} is empty.", name)
    return [_parts(name, item) or [_NOTHING] for item in items]


def _parts(name: str, item: object) -> Sequence[object]:
    if isinstance(item, str):
        return [item] if item else []
    if not isinstance(item, Mapping):
        checks.refuse(name, "a string, a dict, or a list of those", item)
    if "content" in item:
        content = checks.mapping(name, item, ["content"])["content"]
        return _parts(name, content) if isinstance(content, str) else checks.items("content", content)
    fields = checks.mapping(name, item, ["video", "image", "text", "content"])
    return [
        {"type": kind, kind: fields[kind]}
        for kind in ("video", "image", "text")
        if _is_given(fields.get(kind))
    ]


def _is_given(value: object) -> bool:
    return value is not None and not (isinstance(value, str) and not value)


def _punctuated(instruction: str) -> str:
    text = instruction.strip()
    return text + "." if text and not unicodedata.category(text[-1]).startswith("P") else text
