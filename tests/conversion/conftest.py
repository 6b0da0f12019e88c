import io
from types import SimpleNamespace

import pypdfium2
import pytest

from foveal import AsyncLLM


@pytest.fixture
def write_pdf(tmp_path):
    """Saves a PDF that has a page for each text, in its text layer."""

    def write(name, *texts):
        objects = ["<</Type/Catalog/Pages 2 0 R>>", "", "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>"]
        for text in texts:
            content = f"BT /F 2 Tf 2 50 Td ({text}) Tj ET"
            objects.append(f"<</Length {len(content)}>>stream\n{content}\nendstream")
            objects.append(
                "<</Type/Page/Parent 2 0 R/MediaBox[0 0 400 100]/Resources<</Font<</F 3 0 R>>>>"
                f"/Contents {len(objects)} 0 R>>"
            )
        kids = " ".join(f"{number} 0 R" for number in range(5, len(objects) + 1, 2))
        objects[1] = f"<</Type/Pages/Kids[{kids}]/Count {len(texts)}>>"
        body = "".join(f"{number} 0 obj\n{each}\nendobj\n" for number, each in enumerate(objects, 1))
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        with pypdfium2.PdfDocument(io.BytesIO(f"%PDF-1.4\n{body}trailer<</Root 1 0 R>>".encode())) as pdf:
            pdf.save(path)
        return path

    return write


@pytest.fixture
def script(monkeypatch):
    """Has the model answer `script.answer(page, what it has written so far)`, and lists those calls."""
    script = SimpleNamespace(answer=None, calls=[])

    async def answer(llm, page, so_far):
        script.calls.append((page, so_far))
        tokenizer = llm.get_tokenizer()
        ids = [
            *tokenizer.encode(script.answer(page, so_far), add_special_tokens=False),
            tokenizer.eos_token_id,
        ]
        for count in (*range(7, len(ids), 7), len(ids)):
            ending = "stop" if count == len(ids) else None
            yield SimpleNamespace(outputs=[SimpleNamespace(token_ids=ids[:count], finish_reason=ending)])

    def generate(llm, prompt, _):
        so_far = llm.get_tokenizer().decode(prompt["prompt_token_ids"]).partition("Assistant:")[2]
        return answer(llm, prompt["multi_modal_data"]["image"], so_far)

    monkeypatch.setattr(
        AsyncLLM, "chat", lambda llm, chat, _: answer(llm, chat[0]["content"][0]["image"], "")
    )
    monkeypatch.setattr(AsyncLLM, "generate", generate)
    return script
