"""Run by test_real_clients.py in the clients' own environment: python real_clients.py CLIENT URL IMAGE"""

import base64
import json
import sys
from decimal import Decimal
from typing import Literal

from pydantic import UUID4, BaseModel

CLIENT, URL, IMAGE = sys.argv[1:]
TOO_LONG = [{"role": "user", "content": "~" * 2000}]
OPTIONS = {"api_key": "unused", "base_url": f"{URL}/v1", "temperature": 0, "max_retries": 0}


def stay_on_loopback(event, arguments):
    if event == "socket.getaddrinfo" or (event == "socket.connect" and isinstance(arguments[1], tuple)):
        host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0]
        if host not in ("127.0.0.1", b"127.0.0.1"):
            raise PermissionError(f"{host} is not the test's server")


class Click(BaseModel):
    """Clicks a button."""

    side: Literal["left", "right"]
    twice: bool


class Order(BaseModel):
    id: UUID4
    sizes: set[Literal["s", "m"]] = set()
    price: Decimal = Decimal(0)


def error_of(call):
    try:
        call()
    except Exception as error:
        return [kind.__name__ for kind in type(error).__mro__]
    return []


def langchain():
    from langchain_core.messages import HumanMessage, SystemMessage
    from langchain_core.messages.content import create_image_block, create_text_block
    from langchain_openai import ChatOpenAI, OpenAIEmbeddings

    def model(**options):
        return ChatOpenAI(**{"model": "tiny", "max_tokens": 4, **OPTIONS, **options})

    blocks = [create_image_block(url=IMAGE), create_text_block("What?")]  # each gets an id
    role = {"__openai_role__": "developer"}
    turns = [SystemMessage("Be brief.", additional_kwargs=role), HumanMessage(content_blocks=blocks)]
    newer, roomy = {"reasoning_effort": "low", "verbosity": "low"}, model(max_tokens=200)
    cut = model(max_tokens=30).bind_tools([Click], tool_choice="required").invoke("Go.")
    called = roomy.bind_tools([Click], tool_choice="Click").invoke("Go.")
    results = [{"role": "tool", "content": "Done.", "tool_call_id": called.tool_calls[0]["id"]}]
    return {
        "texts": [
            model(**newer).invoke(turns).text,
            "".join(chunk.text for chunk in model().stream(turns)),
            model(use_responses_api=True, **newer).invoke(turns).text,
            "".join(chunk.text for chunk in model(use_responses_api=True).stream(turns)),
        ],
        "clicks": [
            called.tool_calls[0]["args"],
            *(
                roomy.with_structured_output(Click, method=method).invoke("Go.").model_dump()
                for method in ("json_schema", "function_calling")
            ),
        ],
        "served": [
            model().invoke([HumanMessage("Go."), called, *results]).usage_metadata["output_tokens"],
            model().bind_tools([Order], tool_choice="required").invoke("Go.").usage_metadata["output_tokens"],
        ],
        "cut": [cut.content, cut.tool_calls, cut.response_metadata["finish_reason"]],
        "too long": error_of(lambda: model().invoke(TOO_LONG)),
        "embedding": OpenAIEmbeddings(
            model="tiny", api_key="unused", base_url=f"{URL}/v1", check_embedding_ctx_length=False
        ).embed_query("Hello"),
    }


def litellm():
    import litellm

    litellm.telemetry, litellm.suppress_debug_info = False, True

    def ask(messages, provider="hosted_vllm", **options):
        return litellm.completion(f"{provider}/tiny", messages, **{"max_tokens": 4, **OPTIONS, **options})

    shown = {"type": "image_url", "image_url": {"url": IMAGE, "format": "image/png"}}
    text = {"type": "text", "text": "What?", "cache_control": {"type": "ephemeral"}}
    turns = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": [shown, text]}]
    go, function = (
        [{"role": "user", "content": "Go."}],
        {"name": "Click", "parameters": Click.model_json_schema()},
    )
    forced = {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}
    called = ask(go, max_tokens=200, parallel_tool_calls=False, **forced).choices[0].message
    result = {"role": "tool", "content": "Done.", "tool_call_id": called.tool_calls[0].id}
    (cut,) = ask(go, max_tokens=30, **forced).choices
    order = {"type": "json_schema", "json_schema": {"name": "order", "schema": Order.model_json_schema()}}
    return {
        "texts": [
            ask(turns, reasoning_effort="low").choices[0].message.content,
            ask(turns, "openai").choices[0].message.content,
            "".join(chunk.choices[0].delta.content or "" for chunk in ask(turns, stream=True)),
        ],
        "clicks": [
            json.loads(called.tool_calls[0].function.arguments),
            json.loads(ask(go, max_tokens=200, response_format=Click).choices[0].message.content),
        ],
        "served": [
            ask([*go, called, result]).usage.completion_tokens,
            ask(go, response_format=order).usage.completion_tokens,
        ],
        "cut": [cut.message.content or "", cut.message.tool_calls or [], cut.finish_reason],
        "too long": error_of(lambda: ask(TOO_LONG)),
        "embedding": litellm.embedding("hosted_vllm/tiny", ["Hello"], api_base=f"{URL}/v1").data[0][
            "embedding"
        ],
    }


def mineru():
    from mineru_vl_utils.vlm_client import SamplingParams, new_vlm_client

    client = new_vlm_client("http-client", server_url=URL, allow_truncated_content=True, max_retries=0)
    picture = base64.b64decode(IMAGE.partition(",")[2])
    asked = (SamplingParams(temperature=0, max_new_tokens=200, no_repeat_ngram_size=size) for size in (0, 1))
    return [client.predict(picture, "What?", params) for params in asked]


sys.addaudithook(stay_on_loopback)
print(json.dumps({"langchain": langchain, "litellm": litellm, "mineru": mineru}[CLIENT]()))
