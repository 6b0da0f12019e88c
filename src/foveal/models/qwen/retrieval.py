"""The prompts that Qwen3-VL-Embedding and Qwen3-VL-Reranker were trained on. Their words are a format."""

import unicodedata
from dataclasses import replace

from foveal.errors import Place
from foveal.loader.checkpoint import Checkpoint
from foveal.options import checks
from foveal.prompt.chat_template import ChatOptions
from foveal.prompt.inputs import Chat, Parts, PromptOptions
from foveal.prompt.retrieval import Pair, Retrieval

_EMBEDDING_INSTRUCTION = "Represent the user's input."
_RANKING_INSTRUCTION = "Given a search query, retrieve relevant candidates that answer the query."
_JUDGE = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".'
)
_NOTHING = "NULL"
_TURN = "<|im_start|>"
# The text reranker's, whose GGUF files have no chat template.
_TEXT_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_TEXT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% for part in message.content %}{{ part.text }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n<think>\n\n</think>\n\n' }}"
)


class Qwen3VlRetrieval(Retrieval):
    def __init__(self, checkpoint: Checkpoint, template: str | None, default_prompt: str | None) -> None:
        """The embedder declares a chat model's architecture, and is known by its default instruction."""
        self._is_for_text = checkpoint.config.get("model_type") != "qwen3_vl"
        if checkpoint.config.get("classifier_from_token") == ["no", "yes"]:
            self.verdict_tokens = ("yes", "no")
        if self._is_for_text or self.verdict_tokens:
            return
        if any("Represent the user" in (text or "") for text in (template, default_prompt)):
            self.instruction = default_prompt or _EMBEDDING_INSTRUCTION
        else:  # The reranker's files look like the chat model's, so both may score.
            self.verdict_tokens = ("yes", "no")

    def to_embed(self, prompt: object, options: PromptOptions) -> tuple[object, PromptOptions]:
        """As a user's turn after an instruction, up to the answer. The tokenizer adds an end token."""
        if self.instruction is None:
            return prompt, options
        if options.add_special_tokens is None:
            options = replace(options, add_special_tokens=True)
        if isinstance(prompt, Parts):
            prompt = Chat([{"role": "user", "content": prompt.content}], places=[None])
        if not isinstance(prompt, Chat):
            before = f"{_TURN}system\n{_punctuated(self.instruction)}<|im_end|>\n{_TURN}user\n"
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
                    [{"role": "system", "content": _punctuated(self.instruction)}, *messages],
                    [None, *places],
                )
        chat = replace(prompt.options, add_generation_prompt=not prompt.options.continue_final_message)
        return Chat(messages, chat, places), options

    def to_score(self, pair: Pair) -> Chat:
        """The query comes first, so that the prefix cache shares it."""
        usual = _TEXT_INSTRUCTION if self._is_for_text else _RANKING_INSTRUCTION
        task = usual if pair.instruction is None else pair.instruction
        if self._is_for_text:
            content = [f"<Instruct>: {task}\n<Query>: ", *pair.query, "\n<Document>: ", *pair.document]
        else:
            query, document = pair.query or [_NOTHING], pair.document or [_NOTHING]
            content = [f"<Instruct>: {task}<Query>:", *query, "\n<Document>:", *document]
        messages = [{"role": "system", "content": _JUDGE}, {"role": "user", "content": content}]
        return Chat(messages, ChatOptions(_TEXT_TEMPLATE if self._is_for_text else None), [None, None])


def _punctuated(instruction: str) -> str:
    text = instruction.strip()
    return text + "." if text and not unicodedata.category(text[-1]).startswith("P") else text
