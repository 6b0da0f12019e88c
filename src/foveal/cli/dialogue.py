"""A conversation in a terminal: answers stream to stdout, and progress goes to stderr."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from itertools import chain
from typing import Any

from foveal.batch.pdf_options import pages_and_password, pdf_options, with_pdf_options
from foveal.cli.attachments import Attached, Document, Medium, attachment
from foveal.cli.speaker import Message, Speaker, Words, pop_sampling
from foveal.errors import PromptTooLongError
from foveal.media.page_text import PageBudget
from foveal.utils.notices import escaped, logger

_INSTEAD = {
    "text": "The pages' pictures do not fit beside their text, so the model gets the text alone.",
    "images": "The pages' text does not fit, so the model gets their pictures alone.",
}
_Turn = tuple[str, Sequence[Attached]]


class Dialogue:
    def __init__(self, speaker: Speaker, system: str | None, chosen: str | None) -> None:
        """`chosen` is the content of documents, if the user has named it."""
        self._speaker = speaker
        self._opening: list[_Turn] = [("system", [system])] if system else []
        chosen = chosen or ("images" if speaker.reads_documents else None if speaker.takes_images else "text")
        self._all_contents = [chosen] if chosen else ["both", *_INSTEAD]
        self.clear()

    def close(self) -> None:
        self._speaker.close()

    def clear(self) -> None:
        self._turns, self._contents = self._opening, self._all_contents

    def ask(self, attached: Sequence[Attached], question: str) -> None:
        """A turn that fails or is interrupted leaves the conversation as it was."""
        turns, shown = [*self._turns, ("user", [*attached, question])], ""
        content, first, rest = self._begin(turns, shows_progress=bool(attached))
        try:
            with closing(rest):
                for words in chain([first], rest):
                    new = words.text if shown else words.text.lstrip()
                    print(escaped(new), end="", flush=True)
                    shown += new
        finally:
            if shown:
                print()
        if words.cut_by:
            logger.warning("the answer was cut off by %s.", words.cut_by)
        self._turns = [*turns, ("assistant", [shown])]
        self._contents = self._contents[self._contents.index(content) :]

    def _begin(
        self, turns: Sequence[_Turn], *, shows_progress: bool
    ) -> tuple[str, Words, Generator[Words, None, None]]:
        """Starts an answer with as much of the documents as fits."""
        has_documents = any(_is_document(each) for _, attached in turns for each in attached)
        refusals = {}
        for content in self._contents if has_documents else self._contents[:1]:
            budget = PageBudget(self._speaker.max_length)
            try:
                messages = [self._message(role, attached, content, budget) for role, attached in turns]
                answer = self._speaker.answer(messages, content, shows_progress=shows_progress)
                first = next(answer)
            except PromptTooLongError as error:
                refusals[content] = error
                continue
            if refusals:
                logger.warning(_INSTEAD[content])
            return content, first, answer
        advice = " --pages chooses fewer pages." if has_documents else ""
        raise PromptTooLongError(f"{refusals.get('text') or refusals[content]}{advice}")

    def _message(self, role: str, attached: Sequence[Attached], content: str, budget: PageBudget) -> Message:
        access = self._speaker.access
        pieces = (
            each.pieces(content, access, budget) if isinstance(each, Document) else [each]
            for each in attached
        )
        return Message(role, list(chain.from_iterable(pieces)))


def _is_document(attached: Attached) -> bool:
    return isinstance(attached, Document) or (isinstance(attached, Medium) and attached.kind == "file")


class Setup:
    """The flags of `ask` and `chat`. They are checked, and files are found, before a model is loaded."""

    def __init__(self, flags: Mapping[str, Any], schema: object = None) -> None:
        options = dict(flags)
        self._url, self._api_key, self._system = map(options.pop, ("url", "api_key", "system"))
        self._sampling = pop_sampling(options, schema, "--json-schema")
        pages, password = options.pop("pages"), options.pop("password")
        self._options = with_pdf_options(options, pages=pages, password=password)

    def attach(self, names: Iterable[str]) -> list[Attached]:
        return [attachment(name, *pages_and_password(self._options)) for name in names]

    def open(self) -> Dialogue:
        """With a server, PyTorch is never imported."""
        speaker: Speaker
        if self._url is None:
            from foveal.cli.local_model import LocalModel

            speaker = LocalModel(self._sampling, self._options)
        else:
            from foveal.cli.served_model import ServedModel

            speaker = ServedModel(self._url, self._api_key, self._sampling, self._options)
        return Dialogue(speaker, self._system, pdf_options(self._options).get("content"))
