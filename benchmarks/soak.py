"""Many requests with distinct media, a tenth invalid and a tenth abandoned, on caches that are far too small.
Two more clients send very large requests throughout, and some never read their reply.

    python benchmarks/soak.py [--requests 10000] [--clients 24] [--seed 0]

Starts its own servers on loopback, with a tiny random model. Linux only; needs the dev extra.
Exits with 1 if a check fails.
"""

import argparse
import http.client
import json
import random
import socket
import sys
import tempfile
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from prometheus_client.parser import text_string_to_metric_families

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.server.client import CHAT, GREEDY, data_url, image, question, said, video
from tests.support.media_fixtures import clip_bytes, image_bytes, noise
from tests.support.server import server_process, wait_until

# The KV cache holds one full context, or about five of these requests. Far more are sent at once.
SMALL_POOLS = {"kv_cache_memory_bytes": 500_000, "mm_processor_cache_gb": 0.001}
LEDGER = (
    "num_requests_running",
    "num_requests_waiting",
    "kv_cache_usage_perc",
    "mm_cache_pinned",
    "request_memory_bytes",
)
HITS = ("prefix_cache_hits_total", "mm_cache_hits_total")
COMPLETIONS = "/v1/completions"
PATIENCE_SECONDS = 60
UNREAD_SECONDS = 180  # the server drops a stalled reader after 120
ONE_STALLED_IN, STALLED_AT_ONCE = 200, 2
LONGEST_ANSWER = 80  # tokens, of a small request
FEW_STEPS = 4
MEMORY_TOLERANCE = 0.05
ONE_COMPARED_IN = 7  # shares no factor with the cycle of fates
SCHEMA = {"type": "object", "properties": {"side": {"enum": ["left", "right"]}}, "required": ["side"]}
Json = dict[str, Any]


class Check(NamedTuple):
    name: str
    passed: bool
    figures: str


def picture(chance: random.Random) -> str:
    pixels = noise(chance.randrange(24, 160), chance.randrange(24, 120), chance.getrandbits(64))
    return data_url(image_bytes(pixels, chance.choice(["PNG", "JPEG", "WEBP"])))


def clip(chance: random.Random) -> bytes:
    return clip_bytes([noise(64, 48, chance.getrandbits(64)) for _ in range(chance.randrange(2, 7))], fps=1)


def chat(chance: random.Random) -> Json:
    media = (
        [video(clip(chance))]
        if chance.random() < 0.1
        else [image(picture(chance)) for _ in range(chance.choice([1, 1, 1, 2]))]
    )
    options = chance.choice(
        [{}, {}, {"temperature": 1}, {"temperature": 1, "n": 2}, {"structured_outputs": {"json": SCHEMA}}]
    )
    length, seed = chance.randrange(1, LONGEST_ANSWER), chance.getrandbits(32)
    return question(*media, f"What is {seed}?", max_tokens=length, seed=seed, logprobs=True, **options)


def valid_request(chance: random.Random) -> tuple[str, Json]:
    if (kind := chance.randrange(10)) == 0:
        return "/v1/embeddings", {"messages": said(image(picture(chance)))}
    if kind == 1:
        images, params = [picture(chance), picture(chance)], {"max_new_tokens": 24, "temperature": 0}
        return "/generate", {"text": ["<image>", "<image>?"], "image_data": images, "sampling_params": params}
    if kind == 2:
        part = {"type": "input_image", "image_url": picture(chance)}
        return "/v1/responses", {"input": said(part), "max_output_tokens": 24, "temperature": 0}
    return CHAT, {**chat(chance), "stream": chance.random() < 0.5}


def large_request(has_many_prompts: bool, max_tokens: int) -> tuple[str, Json]:
    """Streamed, since a fair share of a full engine is slow, and only silence counts as a hang."""
    if has_many_prompts:
        prompts = [f"Prompt {number}" for number in range(512)]
        return COMPLETIONS, {"prompt": prompts, "max_tokens": max_tokens, "stream": True, **GREEDY}
    return CHAT, question(n=64, max_tokens=8 * max_tokens, temperature=1, seed=0, stream=True)


def invalid_body(chance: random.Random) -> bytes:
    """Each stage of a request's way, from parsing to decoding, refuses one of these."""
    good = image(picture(chance))
    cut = image(data_url(image_bytes(noise(96, 64, chance.getrandbits(64)), "JPEG")[:-128]))
    bodies: list[Callable[[], Json]] = [
        lambda: question(good, temperatur=1),
        lambda: question(good, temperature=-1),
        lambda: question(good, structured_outputs={"regex": "("}),
        lambda: question(good, image(data_url(chance.randbytes(500)))),
        lambda: question(good, video(clip(chance)[:-400])),
        lambda: question(good, "x" * 2000),
        lambda: question(good, cut),
        lambda: question(good, cut, stream=True),
    ]
    if chance.random() < 0.1:
        return json.dumps(question(good)).encode()[:-1]
    return json.dumps(chance.choice(bodies)()).encode()


def answer_in(path: str, text: str) -> object:
    """All of a reply that no cache, batch or neighbour may change. Chat includes each token's logprob."""
    if text.startswith("data: "):
        *chunks, last = (line.removeprefix("data: ") for line in text.splitlines() if line)
        if last != "[DONE]":
            raise ValueError(f"the stream ended with {last}")
        choices = [choice for chunk in chunks for choice in json.loads(chunk)["choices"]]
    elif path == CHAT:
        choices = json.loads(text)["choices"]
    elif path == "/generate":
        return [result["output_ids"] for result in json.loads(text)]
    elif path == "/v1/responses":
        return [item["content"] for item in json.loads(text)["output"]]
    else:
        return json.loads(text)["data"][0]["embedding"]
    answers: dict[int, tuple[str, list[Json]]] = {}
    for choice in choices:
        words, logprobs = answers.get(choice["index"], ("", []))
        words += choice.get("text") or (choice.get("message") or choice.get("delta", {})).get("content", "")
        answers[choice["index"]] = words, logprobs + (choice.get("logprobs") or {"content": []})["content"]
    return answers


@dataclass
class Server:
    url: str

    def connection(self) -> closing[http.client.HTTPConnection]:
        return closing(http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=PATIENCE_SECONDS))

    def exchange(self, path: str, body: bytes | None = None) -> tuple[int, str]:
        with self.connection() as connection:
            connection.request("POST" if body else "GET", path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read().decode()

    def answer(self, path: str, body: Json) -> object:
        status, text = self.exchange(path, json.dumps(body).encode())
        if status != 200:
            raise ValueError(f"status {status}: {text}")
        return answer_in(path, text)

    def abandon(self, chance: random.Random) -> None:
        """Hangs up during the upload, at a random moment after it, or at the first token."""
        moment = chance.choice(["upload", "later", "later", "token"])
        fields = {**chat(chance), "max_tokens": 400, "stream": moment == "token" or chance.random() < 0.5}
        body = json.dumps(fields).encode()
        with self.connection() as connection:
            headers = {"Content-Type": "application/json", "Content-Length": str(len(body))}
            connection.request("POST", CHAT, body[: len(body) // 2] if moment == "upload" else body, headers)
            if moment != "token":
                time.sleep(10 ** chance.uniform(-4, 0))
                return
            with connection.getresponse() as response:
                if response.status != 200:
                    raise ValueError(f"status {response.status}: {response.read().decode()}")

    def send(self, path: str, body: Json) -> http.client.HTTPConnection:
        """Leaves the reply unread. Little of it fits in this side's buffer."""
        connection = self.connection().__enter__()
        connection.sock = socket.socket()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        connection.sock.settimeout(PATIENCE_SECONDS)
        connection.sock.connect((connection.host, connection.port))
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        return connection

    def stall(self, chance: random.Random, stream: bool) -> http.client.HTTPConnection:
        """Asks for about 7 MB, which is more than the sockets hold."""
        fields = {"n": 24, "max_tokens": 1, "prompt_logprobs": 20, "stream": stream}
        return self.send(COMPLETIONS, {"prompt": [chance.randrange(10, 200) for _ in range(200)], **fields})

    def metrics(self) -> Counter[str]:
        """By name, and by name and finish reason or bucket."""
        found: Counter[str] = Counter()
        for family in text_string_to_metric_families(self.exchange("/metrics")[1]):
            for sample in family.samples:
                reason = sample.labels.get("finished_reason") or sample.labels.get("le")
                found[sample.name.removeprefix("foveal:") + (f" {reason}" if reason else "")] += sample.value
        return found

    def hits(self, body: Json) -> list[int]:
        before = self.metrics()
        self.answer(CHAT, body)
        after = self.metrics()
        return [int(after[name] - before[name]) for name in HITS]

    def answers_in_progress(self) -> float:
        metrics = self.metrics()
        return metrics["num_requests_running"] + metrics["num_requests_waiting"]

    def longest_wait(self, before: Counter[str]) -> float:
        """The steps within which every request since those metrics had its first token: a power of 2."""
        name, new = "time_to_first_token_steps", self.metrics() - before
        full = [key for key in new if key.startswith(f"{name}_bucket") and new[key] == new[f"{name}_count"]]
        return min(float(key.split()[1]) for key in full)

    def wait_beside(self, path: str, large: Json) -> float:
        """Of one-token chats, in steps, while a large request would fill the engine."""
        wait_until(lambda: not self.answers_in_progress())
        with closing(self.send(path, large)):
            wait_until(lambda: self.answers_in_progress() >= 64)
            before = self.metrics()
            for number in range(10):
                self.answer(CHAT, question(f"What is {number}?", max_tokens=1))
            return self.longest_wait(before) if self.answers_in_progress() else float("inf")

    def settled_ledger(self) -> dict[str, float]:
        deadline = time.monotonic() + UNREAD_SECONDS
        while True:
            metrics = dict(self.metrics())  # a gauge that is gone must not read as 0
            ledger = {name: metrics[name] for name in LEDGER}
            if not any(ledger.values()) or time.monotonic() > deadline:
                return ledger
            time.sleep(0.05)


@dataclass
class Soak:
    server: Server
    seed: int = 0
    on_progress: Callable[[int], None] = lambda _: None
    fates: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    hangs: list[int] = field(default_factory=list)
    # With their requests, since a clip does not always encode to the same bytes.
    answers: dict[int, tuple[tuple[str, Json], object]] = field(default_factory=dict)
    stalled: deque[http.client.HTTPConnection] = field(default_factory=deque)

    def run(self, requests: int, clients: int) -> Iterator[Check]:
        probe = question(image(picture(self._chance(-1))))
        self.server.answer(CHAT, probe)
        warm, started = self.server.hits(probe), time.monotonic()
        with ThreadPoolExecutor(clients) as pool, ThreadPoolExecutor(2) as large:
            sent = [pool.submit(self._send, number) for number in range(requests)]
            list(large.map(partial(self._send_large, sent[-1].done), (0, 1)))
        for each in sent:
            each.result()
        fates = ", ".join(f"{times:,} {fate}" for fate, times in Counter(self.fates).most_common())
        figures = f"{fates} in {time.monotonic() - started:.0f} s; timed out: {self.hangs}"
        yield Check("no hang", not self.hangs, figures)

        # At worst, a request waits for one answer of each other client.
        mixed, bound = self.server.longest_wait(Counter()), 2 ** (clients * LONGEST_ANSWER).bit_length()
        yield Check(f"first token within {bound:,} steps", mixed <= bound, f"within {mixed:,.0f} for all")
        waits = [self.server.wait_beside(*large_request(each, 100)) for each in (False, True)]
        figures = "within {:g} beside 64 answers, and {:g} beside 512 prompts".format(*waits)
        yield Check(f"a small request within {FEW_STEPS} steps", max(waits) <= FEW_STEPS, figures)

        ledger, metrics, (health, _) = (
            self.server.settled_ledger(),
            self.server.metrics(),
            self.server.exchange("/health"),
        )
        failed, aborted = (int(metrics[f"request_success_total {reason}"]) for reason in ("error", "abort"))
        figures = f"{len(self.faults)} wrong replies, {failed} answers failed, /health {health}"
        is_sound = not self.faults and not failed and health == 200
        yield Check("no unexpected status", is_sound, "; ".join([figures, *self.faults[:5]]))
        yield Check("empty ledger", not any(ledger.values()), str(ledger))
        dropped = [was_dropped(connection) for connection in self.stalled]
        figures = f"the server dropped {sum(dropped)} of the {len(dropped)} that stayed"
        yield Check("stalled readers", bool(dropped) and all(dropped), figures)
        yield Check("aborts", aborted > 0, f"{aborted:,} answers were stopped inside the engine")
        preemptions = int(metrics["num_preemptions_total"])
        yield Check("pre-emption", preemptions > 0, f"{preemptions:,} times")
        cold = self.server.hits(probe)
        figures = f"a repeat had {warm} cached tokens and tiles before, and {cold} after"
        yield Check("eviction", all(warm) and not any(cold), figures)

    def compare(self, idle: Server) -> Check:
        """`idle` has ample caches, and gets one request at a time."""
        unequal = [
            number
            for number, (request, answer) in sorted(self.answers.items())
            if answer != idle.answer(*request)
        ]
        figures = f"{len(unequal)} of {len(self.answers):,} differ {unequal[:10] or ''}"
        return Check("answers as on an idle engine", bool(self.answers) and not unequal, figures)

    def _chance(self, number: int) -> random.Random:
        return random.Random(f"{self.seed} {number}")

    def _send_large(self, is_over: Callable[[], bool], kind: int) -> None:
        """One after the other. Their numbers are negative."""
        for number in count(-1 - kind, -2):
            self._send(number)
            if is_over() or self.hangs:
                return

    def _send(self, number: int) -> None:
        if self.hangs:  # each further request could take as long
            return
        chance, fate = self._chance(number), fate_of(number)
        try:
            if fate == "abandoned":
                self.server.abandon(chance)
            elif fate == "stalled":
                # Three whole replies in a row hold most memory, and the first tenth must have seen that.
                self.stalled.append(self.server.stall(chance, stream=number // ONE_STALLED_IN % 5 >= 3))
                if len(self.stalled) > STALLED_AT_ONCE:
                    self.stalled.popleft().close()
            elif fate == "invalid":
                status, text = self.server.exchange(CHAT, invalid_body(chance))
                if status != 400:
                    raise ValueError(f"status {status}: {text}")
            else:
                request = large_request(number % 2 == 0, 4) if fate == "large" else valid_request(chance)
                answer = self.server.answer(*request)
                if number % ONE_COMPARED_IN == 0 or number in (-1, -2):
                    self.answers[number] = request, answer
        except TimeoutError:
            self.hangs.append(number)
        except (OSError, ValueError, http.client.HTTPException) as error:
            self.faults.append(f"{fate} request {number}: {error!r:.300}")
        self.fates.append(fate)
        if number >= 0:
            self.on_progress(number)


def fate_of(number: int) -> str:
    if number < 0:
        return "large"
    if number % ONE_STALLED_IN == 15:
        return "stalled"
    return {3: "invalid", 8: "abandoned"}.get(number % 10, "valid")


def was_dropped(connection: http.client.HTTPConnection) -> bool:
    """Whether its reply turns out to be cut short."""
    with closing(connection), suppress(ConnectionResetError, http.client.IncompleteRead):
        connection.getresponse().read()
        return False
    return True


def own_mib(process: psutil.Process) -> float:
    """Without mapped libraries, which would be half of the total and hide a leak."""
    memory = process.memory_info()
    return (memory.rss - memory.shared) / 2**20


def steady_memory(sizes: dict[int, float], requests: int) -> Check:
    """The caches are full after a few dozen requests, and every kind has been sent within the first tenth."""
    early = max((size for number, size in sizes.items() if number <= requests // 10), default=float("nan"))
    peak, last = max(sizes.values()), sizes[max(sizes)]
    growth = peak / early - 1
    figures = (
        f"{early:.1f} MiB at most in the first tenth, {peak:.1f} in all ({growth:+.1%}), {last:.1f} at last"
    )
    return Check(f"memory within {MEMORY_TOLERANCE:.0%}", growth <= MEMORY_TOLERANCE, figures)


def main() -> None:
    from tests.support.checkpoints import save_idefics3

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name, default in (("requests", 10_000), ("clients", 24), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        model, sizes = save_idefics3(Path(folder), video=True), {}
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL_POOLS.items()]
        with server_process(model, *flags) as (child, url):
            process = psutil.Process(child.pid)
            soak = Soak(Server(url), options.seed, lambda number: sizes.update({number: own_mib(process)}))
            checks = [*soak.run(options.requests, options.clients), steady_memory(sizes, options.requests)]
        with server_process(model) as (_, url):
            checks.append(soak.compare(Server(url)))
    for name, passed, figures in checks:
        print(f"{'ok' if passed else 'FAILED':6} {name}: {figures}")
    sys.exit(not all(check.passed for check in checks))


if __name__ == "__main__":
    main()
