"""What is timed. A workload asks its questions of any engine, and gives one figure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from foveal.bench.inputs import Inputs
from foveal.errors import ConfigError
from foveal.parsers import doctags


@dataclass(frozen=True)
class Question:
    text: str
    image: bytes | None = None
    frames: Sequence[bytes] = ()
    tokens: int = 1  # to be generated, exactly and greedily
    pdf: Path | None = None  # `image` is its first page
    may_end: bool = False  # before `tokens`
    text_source: Literal["auto", "model"] = "auto"  # for the page of `pdf`


class Work(NamedTuple):
    """The least that the machine had to do."""

    operations: float  # multiplications and additions
    bytes_read: float  # of weights, once for each token of an answer after its first


class Timing(NamedTuple):
    """Of questions asked together, in seconds from the start, which comes before any decoding of media."""

    first_token: float
    last_token: float
    prompt_tokens: int
    """Of the first question, or 0 if it took many prompts. Engines did the same work only if these agree."""
    encoded_units: int | None = None
    tokens: int = 0  # generated, in all the answers


class Engine(Protocol):
    def ask(self, questions: Sequence[Question]) -> Timing: ...


class Figure(NamedTuple):
    value: float
    timing: Timing
    seconds: float  # that the value rests on
    work: Work | None = None


@dataclass(frozen=True)
class Workload:
    run: Callable[[Engine, Inputs], Figure]
    unit: str
    needs: str | None = None  # a modality
    on_request: bool = False
    drafts: bool = False  # an answer that may not end begins to loop, which drafts would flatter
    twin: str | None = None  # runs with it, and differs only for foveal


def _wait(engine: Engine, *questions: Question) -> Figure:
    """For the last of questions that are asked one after another."""
    timing = [engine.ask([question]) for question in questions][-1]
    return Figure(timing.first_token, timing, timing.first_token)


def _photo(engine: Engine, inputs: Inputs) -> Figure:
    return _wait(engine, Question("Describe this image.", inputs.photo()))


def _followup(engine: Engine, inputs: Inputs) -> Figure:
    photo = inputs.photo()
    return _wait(engine, Question("Describe this image.", photo), Question("Which colours are there?", photo))


def _screen(engine: Engine, inputs: Inputs) -> Figure:
    return _wait(engine, *(Question("What is on the screen?", shot) for shot in inputs.screenshots()))


def _video(engine: Engine, inputs: Inputs) -> Figure:
    return _wait(engine, Question("What happens here?", frames=inputs.frames(16)))


def _page(text_source: Literal["auto", "model"], engine: Engine, inputs: Inputs) -> Figure:
    with inputs.page() as (pdf, picture):
        question = Question(doctags.PROMPT, picture, (), 3000, pdf, may_end=True, text_source=text_source)
        timing = engine.ask([question])
    return Figure(timing.last_token, timing, timing.last_token)


def _prefill(engine: Engine, inputs: Inputs) -> Figure:
    timing = engine.ask([Question(inputs.words(1000))])
    return Figure(timing.prompt_tokens / timing.first_token, timing, timing.first_token)


def _story(inputs: Inputs) -> Question:
    return Question(f"{inputs.words(20)}. Tell a long tale that uses these words.", tokens=128)


def _decode1(engine: Engine, inputs: Inputs) -> Figure:
    question = _story(inputs)
    timing = engine.ask([question])
    seconds = timing.last_token - timing.first_token
    if not seconds:
        raise ConfigError("An engine sent its whole answer in one piece, so decode1 cannot be timed on it.")
    return Figure((question.tokens - 1) / seconds, timing, seconds)


def _decode_many(streams: int, engine: Engine, inputs: Inputs) -> Figure:
    questions = [_story(inputs) for _ in range(streams)]
    timing = engine.ask(questions)
    return Figure(
        sum(question.tokens for question in questions) / timing.last_token, timing, timing.last_token
    )


def _prose(streams: int, engine: Engine, inputs: Inputs) -> Figure:
    timing = engine.ask([Question(text, tokens=128, may_end=True) for text in inputs.requests(streams)])
    return Figure(timing.tokens / timing.last_token, timing, timing.last_token)


WORKLOADS = {
    "photo": Workload(_photo, "s", "image"),
    "followup": Workload(_followup, "s", "image"),
    "screen": Workload(_screen, "s", "image"),
    "video": Workload(_video, "s", "video", on_request=True),  # few servers take a list of frames
    # These two are for a document model.
    "page": Workload(partial(_page, "auto"), "s", "image", on_request=True, drafts=True, twin="page_model"),
    "page_model": Workload(partial(_page, "model"), "s", "image", on_request=True, drafts=True),
    "prefill": Workload(_prefill, "tokens/s"),
    "decode1": Workload(_decode1, "tokens/s"),
    "decode16": Workload(partial(_decode_many, 16), "tokens/s"),
    "decode64": Workload(partial(_decode_many, 64), "tokens/s", on_request=True),
    "prose1": Workload(partial(_prose, 1), "tokens/s", on_request=True, drafts=True),
    "prose16": Workload(partial(_prose, 16), "tokens/s", on_request=True, drafts=True),
}
