"""What a refusal costs past each limit, and how cost grows below the limits.

    python benchmarks/limits.py [WORD]

Starts its own servers on loopback, with default limits and a tiny random model, and runs the cases whose
names have WORD; those of answer_length.py begin with "length". Linux only; needs the dev extra. Exits with 1
if a case exceeds its cap.
"""

import http.client
import json
import os
import re
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import PIL.Image

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.answer_length import report_answer_lengths
from foveal.media.limits import MediaLimits
from foveal.options.structured_outputs import MAX_GRAMMAR_CHARACTERS
from foveal.server.settings import ServerSettings
from tests.server.client import CHAT, data_url, image, picture, question, said, video
from tests.support.checkpoints import save_idefics3
from tests.support.media_fixtures import counter_clip, image_bytes, noise
from tests.support.schemas import chained_schema
from tests.support.server import server_process

CONTEXT, VOCABULARY = 32_768, 49_152
BODY, QUEUE, MEDIA = ServerSettings.max_body_bytes, ServerSettings.max_num_queued_reqs, MediaLimits()
REFUSAL_SECONDS, REFUSAL_MIB, BODY_COPIES = 2.0, 200, 2  # memory may be the sum of the last two
GROWTH, SLACK_SECONDS, SLACK_MIB = 15, 0.05, 16  # for ten times the input
REPEATS = 3
Json = dict[str, Any]
Request = tuple[str, Json]
ONE_TILE = {"do_image_splitting": False}


def words(count: int) -> str:
    return ("The picture shows a river, a bridge and a market. " * (count // 50 + 1))[:count]


def turns(count: int) -> list[Json]:
    return [{"role": ("user", "assistant")[index % 2], "content": "Go on."} for index in range(count)]


def tools(count: int) -> list[Json]:
    parameters = {"properties": {"x": {"type": "integer"}}, "required": ["x"]}
    return [{"function": {"name": f"tool{index}", "parameters": parameters}} for index in range(count)]


def schema(fields: int) -> Json:
    """No two are alike, or the second would be compiled already."""
    properties = {f"field{index}": {"type": "integer"} for index in range(fields)}
    return {"title": uuid.uuid4().hex, "properties": properties, "required": list(properties)}


def formatted(given: Json, **fields: Any) -> Json:
    return question(response_format={"type": "json_schema", "json_schema": {"schema": given}}, **fields)


def blank(width: int, height: int) -> str:
    return data_url(image_bytes(PIL.Image.new("1", (width, height))))


def photo(pixels: int) -> str:
    width, height = (int((pixels * ratio) ** 0.5) for ratio in (3 / 2, 2 / 3))
    coarse = PIL.Image.fromarray(noise(width // 8, height // 8))
    return data_url(image_bytes(coarse.resize((width, height)), "JPEG", quality=85))


def padded(size: int) -> str:
    """A small picture in a file of that many bytes."""
    return data_url(image_bytes(noise(32, 32)).ljust(size, b"\0"))


def batch(count: int, marker: str = "Hi", **fields: Any) -> Request:
    params = {"max_new_tokens": 1, **fields.pop("sampling_params", {})}
    return "/generate", {"text": [marker] * count, "sampling_params": params, **fields}


# The words that the refusal must have, and the request.
PAST_THE_LIMITS: dict[str, tuple[str, Callable[[], Request]]] = {
    "body": ("max-body-bytes", lambda: (CHAT, question("x" * BODY))),
    "JSON values": ("JSON values", lambda: (CHAT, question(stop_token_ids=[1] * 2**21))),
    "pixels": ("max_pixels", lambda: (CHAT, question(image(blank(20_000, MEDIA.max_pixels // 20_000 + 1))))),
    "frames": (
        "max_frames",
        lambda: (CHAT, question({**video(counter_clip(MEDIA.max_frames + 1)), "do_sample_frames": False})),
    ),
    "items": ("limit_mm_per_prompt", lambda: (CHAT, question(*[image()] * 1000))),
    "context": ("max_model_len", lambda: (CHAT, question("x" * CONTEXT))),
    "schema size": ("exceeds the limit", lambda: (CHAT, formatted({"title": "x" * MAX_GRAMMAR_CHARACTERS}))),
    "pixels of a side": ("on a side", lambda: (CHAT, question(image(blank(2**20 + 1, 1))))),
    "tools": ("512", lambda: (CHAT, question(tools=tools(513)))),
    "prompts": ("1,024", lambda: batch(1025)),
    "far: longest text that is counted": ("max_model_len", lambda: (CHAT, question(words(2**20 - 100)))),
    "far: 100 MB of text": ("max_model_len", lambda: (CHAT, question(words(10**8)))),
    "far: 100 MB of text with an emoji": ("not ASCII", lambda: (CHAT, question(words(10**8) + "🙂"))),
    "far: 20 MB of control tokens": ("max_model_len", lambda: (CHAT, question("<image>" * 3 * 10**6))),
    "far: 20 MB of markers": ("max_model_len", lambda: batch(1, "<image>" * 3 * 10**6)),
    "far: 200,000 messages": ("max_model_len", lambda: (CHAT, question(messages=turns(200_000)))),
    "far: 200,000 input items": ("max_model_len", lambda: ("/v1/responses", {"input": turns(200_000)})),
    "far: 100,000 tools": ("512", lambda: (CHAT, question(tools=tools(100_000)))),
    "far: 2 million ids": ("max_model_len", lambda: ("/v1/completions", {"prompt": [1] * 2_000_000})),
    "far: a million images": (
        "max_model_len",
        lambda: ("/generate", {"text": "", "image_data": ["a"] * 10**6}),
    ),
    "far: a chain of 10,000 references": ("too deeply", lambda: (CHAT, formatted(chained_schema(10_000)))),
    "far: a million inputs": ("1,024", lambda: ("/v1/embeddings", {"input": [{}] * 10**6})),
    "far: a million wrong values": ("stop[0]", lambda: (CHAT, question(stop=[1] * 10**6))),
    "far: 500,000 unknown fields": ("0 is", lambda: (CHAT, question() | dict.fromkeys(range(500_000), 1))),
}

# The usual size, and the request for a size. /tokenize leaves out the model, whose attention is quadratic.
BELOW_THE_LIMITS: dict[str, tuple[int, Callable[[int], Request]]] = {
    "characters": (50_000, lambda n: ("/tokenize", {"messages": said(words(n))})),
    "messages": (1000, lambda n: ("/tokenize", {"messages": turns(n)})),
    "parts of a tool's result": (
        5000,
        lambda n: ("/tokenize", {"messages": [{"role": "tool", "content": [words(20)] * n}]}),
    ),
    "tools shown": (50, lambda n: ("/tokenize", {"messages": turns(1), "tools": tools(n)})),
    # As required tools are enforced, but without their prompt.
    "alternatives of a schema": (50, lambda n: (CHAT, formatted({"anyOf": [schema(1) for _ in range(n)]}))),
    "schema fields": (100, lambda n: (CHAT, formatted(schema(n)))),
    "choices": (
        8000,
        lambda n: (CHAT, question(structured_outputs={"choice": [*map(str, range(n)), uuid.uuid4().hex]})),
    ),
    "answers to one schema": (12, lambda n: (CHAT, formatted(schema(1000), n=n))),
    "stop strings": (25, lambda n: (CHAT, question(stop=[f"END{i}" for i in range(n)], max_tokens=200))),
    "logit_bias": (
        3000,
        lambda n: (CHAT, question(logit_bias=dict.fromkeys(range(n), 1), max_tokens=200)),
    ),
    "repeats in allowed_token_ids": (
        10**5,
        lambda n: (CHAT, question(allowed_token_ids=[5] * n, max_tokens=100)),
    ),
    "streamed tokens": (200, lambda n: (CHAT, question(max_tokens=n, stream=True, logprobs=True))),
    "images": (
        99,
        lambda n: (
            "/tokenize",
            {"messages": said(*(image(picture(i)) for i in range(n))), "mm_processor_kwargs": ONE_TILE},
        ),
    ),
    "pixels of a photo": (12 * 10**6, lambda n: (CHAT, question(image(photo(n))))),
    "pixels of a strip": (10**5, lambda n: (CHAT, question(image(blank(n, 1))))),
    "bytes of an image": (9 * 10**6, lambda n: (CHAT, question(image(padded(n)), "🙂"))),
    "frames of a clip": (
        3600,
        lambda n: (CHAT, question({**video(counter_clip(n)), "num_frames": 16})),
    ),
    "prompts that share an image": (10, lambda n: batch(n, "<image>", image_data=padded(5 * 10**6))),
    "prompts that share a logit_bias": (
        100,
        lambda n: batch(n, sampling_params={"logit_bias": dict.fromkeys(range(3000), 1)}),
    ),
}


class Cost(NamedTuple):
    seconds: float
    mib: float
    status: int
    reply: str


@dataclass
class Meter:
    url: str
    pid: int

    def connection(self) -> closing[http.client.HTTPConnection]:
        return closing(http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=300))

    def cost(self, path: str, body: bytes) -> Cost:
        """Memory is the server's peak above what it had before."""
        Path(f"/proc/{self.pid}/clear_refs").write_text("5")  # resets the peak
        before, started = self._peak_mib(), time.perf_counter()
        with self.connection() as connection:
            connection.request("POST", path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            reply = response.read().decode()
        return Cost(time.perf_counter() - started, self._peak_mib() - before, response.status, reply)

    def cost_when_full(self) -> Cost:
        """Answers that go on for long fill the queue."""
        body = spelt(question(max_tokens=CONTEXT // 2))
        with ExitStack() as stack:
            for _ in range(QUEUE):
                headers = {"Content-Type": "application/json"}
                stack.enter_context(self.connection()).request("POST", CHAT, body, headers)
            time.sleep(5)
            return self.cost(CHAT, spelt(question()))

    def _peak_mib(self) -> float:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())[0]) / 1024


def spelt(body: Json) -> bytes:
    return json.dumps(body, ensure_ascii=False).encode()


def report_refusal(name: str, cause: str, cost: Cost, body_bytes: int) -> bool:
    is_clear = 400 <= cost.status < 500 and cause in cost.reply
    is_cheap = cost.seconds <= REFUSAL_SECONDS and cost.mib <= REFUSAL_MIB + BODY_COPIES * body_bytes / 2**20
    verdict = "ok" if is_clear and is_cheap else "FAILED"
    print(f"{verdict:6} {name:36} {cost.status} {cost.seconds:7.3f} s {cost.mib:5.0f} MiB", end="")
    print("" if is_clear else f"  {cost.reply:.200}", flush=True)
    return is_clear and is_cheap


def least_cost(meter: Meter, request: Callable[[int], Request], size: int) -> Cost:
    """The shortest time and the highest peak of a few runs. A new salt keeps the caches out."""
    costs = []
    for _ in range(REPEATS):
        path, body = request(size)
        salt = {} if path == "/tokenize" else {"cache_salt": uuid.uuid4().hex}
        costs.append(meter.cost(path, spelt(body | salt)))
    worst = max(costs, key=lambda cost: cost.status)
    return worst._replace(seconds=min(cost.seconds for cost in costs), mib=max(cost.mib for cost in costs))


def report_growth(name: str, size: int, usual: Cost, large: Cost) -> bool:
    failures = [cost.reply for cost in (usual, large) if cost.status != 200]
    passed = (
        not failures
        and large.seconds <= GROWTH * usual.seconds + SLACK_SECONDS
        and large.mib <= GROWTH * usual.mib + SLACK_MIB
    )
    print(
        f"{'ok' if passed else 'FAILED':6} {name:32} {size:>10,} and x10: "
        f"{usual.seconds:6.3f} {large.seconds:6.3f} s {usual.mib:5.0f} {large.mib:5.0f} MiB",
        *(reply[:200] for reply in failures),
        flush=True,
    )
    return passed


@contextmanager
def warm_server(model: Path) -> Iterator[Meter]:
    with server_process(model) as (process, url):
        meter = Meter(url, process.pid)
        meter.cost(CHAT, spelt(formatted(schema(1), messages=said(image(), video(counter_clip(2))))))
        yield meter


def main(word: str = "") -> None:
    # Freed memory goes back to the system at once, so that one case does not hide the next one's peak.
    os.environ |= {"MALLOC_MMAP_THRESHOLD_": "131072", "MALLOC_TRIM_THRESHOLD_": "131072"}
    results = []
    with tempfile.TemporaryDirectory() as folder:
        model = save_idefics3(
            Path(folder), video=True, vocab_size=VOCABULARY, max_position_embeddings=CONTEXT
        )
        with warm_server(model) as meter:
            for name, (cause, request) in PAST_THE_LIMITS.items():
                if word in name:
                    path, body = request()
                    data = spelt(body)
                    results.append(report_refusal(name, cause, meter.cost(path, data), len(data)))
            if word in "queue":
                results.append(report_refusal("queue", "max-num-queued-reqs", meter.cost_when_full(), 0))
        for name, (size, sized) in BELOW_THE_LIMITS.items():
            if word in name:
                with warm_server(model) as meter:  # a heap that other cases grew would hide the usual size
                    usual, large = (least_cost(meter, sized, count) for count in (size, 10 * size))
                results.append(report_growth(name, size, usual, large))
        if word in "length" or word.startswith("length"):
            results += report_answer_lengths(Path(folder, "text"), word)
    sys.exit(not all(results) if results else f"No case has {word!r} in its name.")


if __name__ == "__main__":
    main(*sys.argv[1:2])
