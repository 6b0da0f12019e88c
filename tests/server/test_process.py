"""The command, in a process of its own."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pydantic
import pytest

from tests.server.client import CHAT, Client, data_url, image, joined, picture, question, said
from tests.support.media_fixtures import card, image_bytes
from tests.support.server import failure, server_process, serving, wait_until

REAL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def test_a_port_in_use_is_refused_before_the_model_is_looked_for(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: Address already in use" in failure(tmp_path, "--port", port)


def test_a_killed_server_restarts_on_its_port_and_a_terminated_one_drains(tiny_smolvlm):
    flags = ["--served-model-name", "owl", "--api-key", "secret", "--max-num-seqs", 1]
    bodies = [question(image(picture(seed)), model="owl", max_tokens=700) for seed in range(4)]

    with (
        server_process(tiny_smolvlm, *flags) as (process, url),
        Client(url) as client,
        ThreadPoolExecutor() as pool,
    ):
        assert client.post(CHAT, json=bodies[0]).status_code == 401
        client.headers["Authorization"] = "Bearer secret"
        expected = client.text(bodies[0])
        replies = [pool.submit(client.ask, {**body, "n": 64}) for body in bodies]
        wait_until(lambda: client.metric("num_requests_waiting") > 64)
        process.kill()
        assert all(isinstance(reply.exception(), httpx.TransportError) for reply in replies)

    flags += ["--port", client.base_url.port]
    with server_process(tiny_smolvlm, *flags) as (process, url), Client(url) as client:
        client.headers["Authorization"] = "Bearer secret"
        with client.stream("POST", CHAT, json={**bodies[0], "n": 2, "stream": True}) as response:
            process.terminate()
            *lines, last = filter(None, response.iter_lines())
        assert last == "data: [DONE]"
        assert joined([json.loads(line[6:]) for line in lines], index=1) == expected
        assert process.wait(60) == 0


@pytest.fixture(scope="module")
def official():
    with serving(REAL) as url, openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        yield client


RED = data_url(image_bytes(card().resize((1, 1), box=(0, 0, 4, 4)).resize((64, 64))))


@pytest.mark.real_weights
def test_the_official_client_asks_about_an_image(official):
    options = {"model": REAL, "temperature": 0}
    asked = "What colour is this image?"
    messages = said(image(RED, detail="low"), asked)
    whole = official.chat.completions.create(messages=messages, max_tokens=12, **options)
    *chunks, last = official.chat.completions.create(
        messages=messages, max_tokens=12, stream=True, stream_options={"include_usage": True}, **options
    )
    parts = [
        {"type": "input_image", "image_url": RED, "detail": "low"},
        {"type": "input_text", "text": asked},
    ]
    response = official.responses.create(input=said(*parts), max_output_tokens=12, **options)
    text = whole.choices[0].message.content
    assert "red" in text.lower()
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == response.output_text == text
    assert last.usage.prompt_tokens_details.cached_tokens >= 64
    with pytest.raises(openai.BadRequestError) as refused:
        official.chat.completions.create(messages=messages, top_p=2, **options)
    assert refused.value.param == "top_p"


@pytest.mark.real_weights
def test_the_official_client_gets_objects_and_tool_calls(official):
    class Paint(pydantic.BaseModel):
        colour: str = pydantic.Field(pattern="^(red|green|blue)$")

    options = {"model": REAL, "temperature": 0, "max_tokens": 60}
    options["messages"] = said(image(RED, detail="low"), "What colour is this image?")
    parsed = official.chat.completions.parse(response_format=Paint, **options)
    called = official.chat.completions.parse(
        tools=[openai.pydantic_function_tool(Paint)],
        tool_choice="required",
        parallel_tool_calls=False,
        **options,
    )
    assert parsed.choices[0].message.parsed == Paint(colour="red")
    assert isinstance(called.choices[0].message.tool_calls[0].function.parsed_arguments, Paint)
