"""What serving costs: decoding against the offline engine, and /health and a stream during photos.

    python benchmarks/server.py [MODEL] [--streams 16] [--tokens 128] [--repeats 5] [--photos 3]

Starts its own server on loopback. The client shares the machine's cores with it.
"""

import argparse
import base64
import http.client
import io
import json
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

sys.path.insert(0, str(Path(__file__).parents[1]))

from foveal import LLM, SamplingParams
from tests.support.server import serving

WORDS = ["harbour", "lantern", "orchard", "violin", "glacier", "compass", "bakery", "meadow", "anchor"]
Messages = list[dict[str, Any]]


def chat_body(messages: Messages, tokens: int, **extra: Any) -> bytes:
    options = {
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    return json.dumps({"messages": messages, "max_tokens": tokens, **options, **extra}).encode()


def stream(port: int, body: bytes) -> int:
    """Parses each chunk as it comes, as a client would. Returns the tokens generated."""
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        if response.status != 200:
            raise SystemExit(response.read().decode())
        chunks = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
    return int(chunks[-1]["usage"]["completion_tokens"])


def unseen_conversations(count: int) -> list[Messages]:
    topics = (" ".join(random.choices(WORDS, k=20)) for _ in range(count))
    return [[{"role": "user", "content": f"{topic}. Tell a long tale."}] for topic in topics]


def served_rate(port: int, conversations: list[Messages], tokens: int) -> float:
    started = time.perf_counter()
    with ThreadPoolExecutor(len(conversations)) as pool:
        generated = sum(pool.map(lambda messages: stream(port, chat_body(messages, tokens)), conversations))
    return generated / (time.perf_counter() - started)


def offline_rate(llm: LLM, conversations: list[Messages], tokens: int) -> float:
    params, started = SamplingParams(temperature=0, ignore_eos=True, max_tokens=tokens), time.perf_counter()
    outputs = llm.chat(conversations, params, use_tqdm=False)
    return sum(len(output.outputs[0].token_ids) for output in outputs) / (time.perf_counter() - started)


def unseen_photo() -> Messages:
    """24 megapixels, with about as much detail as a camera's JPEG."""
    coarse = np.random.default_rng().integers(0, 256, (500, 750, 3), np.uint8)
    file = io.BytesIO()
    PIL.Image.fromarray(coarse).resize((6000, 4000)).save(file, "JPEG", quality=85)
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    return [{"role": "user", "content": [{"type": "image_url", "image_url": url}, "Describe this."]}]


def health_waits(port: int, photos: int) -> list[float]:
    """In seconds, from the photos' upload to their answers."""
    bodies, waits = [chat_body(unseen_photo(), 1) for _ in range(photos)], []
    with ThreadPoolExecutor(photos) as pool, closing(http.client.HTTPConnection("127.0.0.1", port)) as probe:
        replies = [pool.submit(stream, port, body) for body in bodies]
        while not all(reply.done() for reply in replies):
            started = time.perf_counter()
            probe.request("GET", "/health")
            with probe.getresponse() as response:
                if response.status != 200:
                    raise SystemExit(response.read().decode())
            waits.append(time.perf_counter() - started)
            time.sleep(0.02)
    for reply in replies:
        reply.result()
    return waits


def longest_pause(port: int) -> float:
    """In seconds, between the chunks of a stream while another request's photo is answered."""
    body, arrivals = chat_body(unseen_photo(), 1), []
    with ThreadPoolExecutor(1) as pool, closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        # With logprobs, a token that prints nothing still sends a chunk, and is not taken for a pause.
        tale = chat_body(unseen_conversations(1)[0], 4000, logprobs=True)
        connection.request("POST", "/v1/chat/completions", tale, {"Content-Type": "application/json"})
        response = connection.getresponse()
        photo = pool.submit(stream, port, body)
        for _ in response:
            arrivals.append(time.perf_counter())
            if photo.done():
                break
    photo.result()
    return float(np.diff(arrivals).max())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    for name, default in (("streams", 16), ("tokens", 128), ("repeats", 5), ("photos", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()

    with serving(options.model) as url, LLM(options.model) as llm:
        port, pairs = int(url.rpartition(":")[2]), []
        for _ in range(options.repeats + 1):  # in turns, so that both meet the same machine
            conversations = unseen_conversations(options.streams)
            offline = offline_rate(llm, conversations, options.tokens)
            pairs.append((offline, served_rate(port, conversations, options.tokens)))
        del pairs[0]  # the warm-up
        shares = [served / offline for offline, served in pairs]
        offline, served = map(statistics.median, zip(*pairs, strict=True))
        print(
            f"{options.streams} streams: {served:.0f} tokens/s served, {offline:.0f} offline: "
            f"{statistics.median(shares):.1%} ({min(shares):.1%} to {max(shares):.1%})",
            flush=True,
        )
        if options.photos:
            waits = health_waits(port, options.photos)
            print(
                f"/health during {options.photos} photos: median {statistics.median(waits) * 1e3:.1f} ms, "
                f"worst {max(waits) * 1e3:.0f} ms, of {len(waits)} probes"
            )
            pauses = [longest_pause(port) for _ in range(options.photos)]
            print(f"a stream's longest pause during {options.photos} photos: {max(pauses) * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
