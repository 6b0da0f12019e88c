"""Reads a scanned PDF into JSON, page by page. If it is interrupted, the same command resumes it.

python examples/transcribe_pdf.py scan.pdf pages.jsonl
"""

import argparse
import json

import foveal

PAGE = {
    "type": "object",
    "properties": {
        "title": {"type": "string", "maxLength": 80},
        "first_paragraph": {"type": "string", "maxLength": 300},
    },
    "required": ["title", "first_paragraph"],
    "additionalProperties": False,
}
PROMPT = "Read this page. Give its title and the text of its first paragraph as JSON."

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("pdf")
parser.add_argument("output")
parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
arguments = parser.parse_args()

for row in foveal.run_batch(
    arguments.pdf, arguments.output, model=arguments.model, prompt=PROMPT, json_schema=PAGE
):
    if row["error"]:
        print(row["custom_id"], "failed:", row["error"]["message"])
    elif (choice := row["response"]["body"]["choices"][0])["finish_reason"] == "length":
        print(row["custom_id"], "was cut short by max_tokens")
    else:
        print(row["custom_id"], json.loads(choice["message"]["content"]))
