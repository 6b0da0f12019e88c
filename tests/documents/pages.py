"""Pages that are set here, and a model that answers as a test tells it to."""

import asyncio
import re
from types import SimpleNamespace

from foveal.documents.document import write
from foveal.documents.page_reader import PageReader, Reading
from foveal.media.blobs import MemoryBlob
from foveal.media.image import DeferredImage
from foveal.media.limits import MediaLimits
from foveal.media.pdf import PageImage
from foveal.media.sources import MediaAccess
from foveal.options.sampling import SamplingParams
from foveal.parsers.doctags import head
from foveal.parsers.markup import DocTags
from foveal.utils.boxes import Box
from tests.media.documents import written_pdf

WIDTH, HEIGHT = 420, 300  # points
FONTS = {"B": "Helvetica-Bold", "M": "Courier"}
PROSE = [
    "The water will be turned off on Monday from nine until noon, while",
    "the main valve is replaced. Please fill a few bottles on the evening",
    "before, and keep the taps closed until the work has been finished.",
]


def text(words, left=30, top=40, size=10, font="F1", before=""):
    """`top` is the baseline, from the top of the page."""
    escaped = re.sub(r"[()\\]", r"\\\g<0>", words)
    return f"q BT {before} /{font} {size} Tf {left} {HEIGHT - top} Td ({escaped}) Tj ET Q\n"


def lines(texts, left=30, top=40, size=10, font="F1", pitch=12):
    return "".join(text(each, left, top + pitch * place, size, font) for place, each in enumerate(texts))


def bar(left, top, width, height):
    return f"{left} {HEIGHT - top - height} {width} {height} re f\n"


def rows(cells, lefts, top=40, pitch=16):
    return "".join(
        text(cell, left, top + pitch * place)
        for place, row in enumerate(cells)
        for cell, left in zip(row, lefts, strict=True)
        if cell
    )


def tag(name, left, top, right, bottom):
    return head(name, Box(left, top, right, bottom).scaled(1 / WIDTH, 1 / HEIGHT))


class Page(DeferredImage):
    def __init__(self, content, mapping=None, **options):
        """`mapping` gives each code of the first font the character that the layer is to claim."""
        fonts = "".join(f"/{key}<</Type/Font/Subtype/Type1/BaseFont/{name}>>" for key, name in FONTS.items())
        own, objects = "", []
        if mapping:
            pairs = "".join(
                f"<{ord(code):02x}><{each.encode('utf-16-be').hex()}>" for code, each in mapping.items()
            )
            table = (
                f"1 begincodespacerange<00><ff>endcodespacerange {len(mapping)} beginbfchar{pairs}endbfchar"
            )
            own, objects = "/ToUnicode 5 0 R", [f"<</Length {len(table)}>>\nstream\n{table}\nendstream"]
        font = f"<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding{own}>>{fonts}"
        self.data = written_pdf(content, size=(WIDTH, HEIGHT), font=font, objects=objects, **options)

    def open(self, access=None, background=(255, 255, 255)):
        return PageImage(MemoryBlob(self.data), 1, None, MediaLimits(), background)


class Tokenizer:
    """It splits tags as DocTags models do, and knows the words that have a vowel."""

    _PIECE = re.compile(r"</?(?!loc)[a-z_0-9]+>|><(?=loc)|loc|\d+| ?(?=[a-z]*[aeiouy])[a-z]+|.", re.DOTALL)

    def __init__(self):
        self._ids = {"": 0}

    def encode(self, words, **_):
        return [self._ids.setdefault(piece, len(self._ids)) for piece in self._PIECE.findall(words)]

    def decode(self, ids, **_):
        pieces = list(self._ids)
        return "".join(pieces[each] for each in ids)

    def apply_chat_template(self, messages, **_):
        return self.encode(messages[0]["content"][1]["text"] + "\0")


class ScriptedLLM:
    """`answer(call)` gives what the model writes next, and may give its logprob with that."""

    def __init__(self, answer, thoughts=None):
        self.answer, self.calls, self._tokenizer = answer, [], Tokenizer()
        self.info = SimpleNamespace(
            access=MediaAccess(None, True), thoughts=thoughts, edge_options=lambda _: {}
        )

    def get_tokenizer(self):
        return self._tokenizer

    def get_default_sampling_params(self):
        return SamplingParams()

    async def in_pool(self, work):
        return work()

    async def generate(self, request, params):
        prompt, _, written = self._tokenizer.decode(request["prompt_token_ids"]).partition("\0")
        picture = request["multi_modal_data"]["image"]
        self.calls.append(SimpleNamespace(prompt=prompt, written=written, picture=picture, edge=picture.edge))
        answer = self.answer(self.calls[-1])
        words, logprob = answer if isinstance(answer, tuple) else (answer, 0.0)
        ids = [*self._tokenizer.encode(words), 0][: params.max_tokens]
        logprobs = [
            {each: SimpleNamespace(logprob=logprob, decoded_token=self._tokenizer.decode([each]))}
            for each in ids
        ]
        reason = "length" if ids[-1] else "stop"
        output = SimpleNamespace(token_ids=ids, logprobs=logprobs, finish_reason=reason, stop_reason=None)
        yield SimpleNamespace(outputs=[output], finished=True)

    def read(self, source, markup=None, max_tokens=2000, text_source="auto"):
        markup = markup or DocTags()
        return asyncio.run(
            PageReader(self, Reading(markup, markup.prompt, max_tokens, text_source)).read(source, 1)
        )


def laying_out(*heads):
    """A model that names these elements in turn, and would invent their text."""

    def answer(call):
        done = call.written.count("<loc_") // 4
        return heads[done] + "Invented 999" if done < len(heads) else "</doctag>"

    return ScriptedLLM(answer)


def markdown(page):
    return write([page], "md", name="a", headers="keep", picture=lambda *_: None).partition("\n\n")[2].strip()
