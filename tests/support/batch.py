"""Inputs for batch jobs, and ways to read what they wrote."""

import json


def request(custom_id, body=None, url="/v1/chat/completions"):
    messages = [{"role": "user", "content": f"About {custom_id}"}]
    body = body or {"messages": messages, "max_tokens": 6, "temperature": 0}
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


def save_requests(path, count):
    path.write_text("".join(request(f"r{index}") + "\n" for index in range(count)))
    return path


def records(path):
    """In the order of the input."""
    return sorted(map(json.loads, path.read_text().splitlines()), key=lambda record: int(record["id"][4:]))


def answer(record):
    assert record["error"] is None, record["error"]
    return record["response"]["body"]["choices"][0]["message"]["content"]


def answers(path):
    """A list, in which a repeated row would show."""
    return [(record["custom_id"], answer(record)) for record in records(path)]


def lines_in(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0
