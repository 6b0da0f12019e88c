"""A screen agent's loop through the `openai` client. Each turn encodes only the tiles that have changed.

foveal serve HuggingFaceTB/SmolVLM-256M-Instruct
python examples/screen_agent.py "Open the settings" step1.png step2.png step3.png
"""

import argparse
import base64
import json
from pathlib import Path

from openai import OpenAI

ACTION = {
    "type": "object",
    "properties": {
        "action": {"enum": ["click", "type", "scroll", "done"]},
        "target": {"type": "string", "maxLength": 40},
    },
    "required": ["action", "target"],
    "additionalProperties": False,
}

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("goal")
parser.add_argument("screenshots", nargs="+", type=Path, help="PNG files, in place of a live screen")
parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
arguments = parser.parse_args()

with OpenAI(base_url=arguments.url, api_key="none") as client:
    model, history = client.models.list().data[0].id, []
    for path in arguments.screenshots:
        url = f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"
        content = [
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "text", "text": f"The goal: {arguments.goal}. What is the next action?"},
        ]
        history.append({"role": "user", "content": content})
        reply = client.chat.completions.create(
            model=model,
            messages=history,
            temperature=0,
            response_format={"type": "json_schema", "json_schema": {"name": "action", "schema": ACTION}},
        )
        history.append(message := reply.choices[0].message)
        encoded = sum(item["num_encoded_units"] for item in reply.media)
        print(f"{path.name}: {json.loads(message.content)}; {encoded} tiles encoded")
