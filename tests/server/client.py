"""A small client for the server's tests, and the pieces of their requests."""

import base64
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from foveal.core.step import Sample
from foveal.worker import model_runner
from tests.support.media_fixtures import image_bytes, noise
from tests.support.server import holdings, serving_here, wait_until

CHAT = "/v1/chat/completions"
GREEDY = {"temperature": 0, "ignore_eos": True}


def data_url(data, kind="image/png"):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def picture(seed=0, width=96, height=64):
    return data_url(image_bytes(noise(width, height, seed)))


def image(url=None, **options):
    return {"type": "image_url", "image_url": {"url": url or picture(), **options}}


def video(data):
    return {"type": "video_url", "video_url": {"url": data_url(data, "video/mp4")}}


def said(*parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return [{"role": "user", "content": content}]


def question(*parts, **fields):
    return {"messages": said(*parts or ["Hello"]), "max_tokens": 6, **GREEDY, **fields}


# A request that each route serves.
GOOD = {
    CHAT: question(),
    "/v1/completions": {"prompt": "Hello", "max_tokens": 2},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 2},
    "/generate": {"text": "Hello", "sampling_params": {"max_new_tokens": 2}},
    "/tokenize": {"messages": said("Hello")},
    "/detokenize": {"tokens": [1]},
    "/encode": {"text": "Hello"},
    "/v1/embeddings": {"input": "Hello"},
    "/pooling": {"input": "Hello"},
}


def events_of(response):
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    lines = [line[6:] for line in response.text.splitlines() if line.startswith("data: ")]
    return [json.loads(line) for line in lines if line != "[DONE]"]


def joined(chunks, index=0):
    choices = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
    return "".join(choice.get("text") or choice.get("delta", {}).get("content", "") for choice in choices)


def refusal(response, status=400):
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (status, status), error
    assert error.keys() == {"message", "type", "param", "code"}
    return error


class Client(httpx.Client):
    def __init__(self, url, service=None):
        super().__init__(base_url=url, timeout=60, trust_env=False, verify=False)
        self.service = service
        # Strict, so that a reply which its types do not describe is an error.
        self.openai = openai.OpenAI(
            base_url=f"{url}/v1", api_key="none", max_retries=0, _strict_response_validation=True
        )

    def ask(self, body, path=CHAT):
        response = self.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def chunks(self, body, path=CHAT):
        response = self.post(path, json={**body, "stream": True})
        events = events_of(response)
        assert (
            response.text.count("data: [DONE]")
            == response.text.endswith("[DONE]\n\n")
            != ("error" in events[-1])
        )
        return events

    def text(self, body):
        return self.ask(body)["choices"][0]["message"]["content"]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        (value,) = [
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"foveal:{name}" and labels.items() <= sample.labels.items()
        ]
        return value

    @contextmanager
    def connection(self, body, path=CHAT, withheld=0):
        """Sends a request, but for its last `withheld` bytes, and hangs up when the block ends."""
        data = json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        head += f"Authorization: {self.headers.get('Authorization', 'none')}\r\n"
        with socket.create_connection((self.base_url.host, self.base_url.port), timeout=60) as stream:
            stream.sendall(
                f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data[: len(data) - withheld]
            )
            yield stream

    # The rest needs a server in this process.

    @property
    def core(self):
        return self.service.llm._engine._core

    def holdings(self):
        return holdings(self.service.llm)

    def wait_until_idle(self):
        wait_until(lambda: not any(self.holdings()))

    def forget(self):
        call = self.service.llm._loop.call
        call(self.core.scheduler.pages.forget).result()
        call(self.service.llm._engine.reset_mm_cache).result()

    @contextmanager
    def scripted(self, script):
        """The model says `script`, a text or ids, and then ends."""
        tokenizer = self.service.llm.get_tokenizer()
        ids = [
            *(tokenizer.encode(script, False) if isinstance(script, str) else script),
            tokenizer.eos_token_id,
        ]
        with mock.patch.object(model_runner, "sample", lambda _, d: Sample(ids[d.generated])):
            yield

    def prompt_of(self, body):
        return self.ask({"tokens": self.ask(body, "/tokenize")["tokens"]}, "/detokenize")["prompt"]


@contextmanager
def served(model, settings=None, **options):
    with serving_here(model, settings, **options) as (service, url), Client(url, service) as client:
        yield client
        client.openai.close()


@contextmanager
def beside_a_running_answer(server, body):
    """The answer to `body` has begun before the block, and cannot end until after it. Yields a future of it.

    Meanwhile the engine takes a step only for other requests, which so share each step with it.
    """
    loop, step, released = server.service.llm._loop, server.core.step, threading.Event()

    def step_in_company(**options):
        is_alone = [request.has_reported for request in loop._collectors] == [True]
        return [] if is_alone and not released.wait(0.002) else step(**options)

    with mock.patch.object(server.core, "step", step_in_company), ThreadPoolExecutor(1) as pool:
        running = pool.submit(server.chunks, body)
        try:
            wait_until(lambda: any(request.has_reported for request in list(loop._collectors)))
            yield running
            assert not running.done()
        finally:
            released.set()
