"""What is drafted, replayed against answers that are known beforehand."""

import json
import random
from unittest import mock

import pytest

from foveal import LLM, MediaError
from foveal.loader.checkpoint import Checkpoint
from foveal.media.pages import pages_of
from foveal.media.pdf import PageImage
from foveal.media.sources import MediaAccess
from foveal.speculative.cost import StepCost
from foveal.speculative.drafter import Drafter
from foveal.speculative.sources import Reference
from foveal.tokenizer.tokenizer import Tokenizer
from tests.server.client import CHAT, question, served
from tests.support.engines import decoded, greedy, user
from tests.support.shared import shared_file

FIXED_ROWS = 10
WORDS = [
    "river",
    "stone",
    "market",
    "window",
    "paper",
    "engine",
    "winter",
    "garden",
    "letter",
    "bridge",
    "music",
    "table",
    "naïve",
    "東京",
]
TWO_LINES = b"""%PDF-1.4
1 0 obj <</Type /Catalog /Pages 2 0 R>> endobj
2 0 obj <</Type /Pages /Kids [3 0 R] /Count 1>> endobj
3 0 obj <</Type /Page /Parent 2 0 R /MediaBox [0 0 300 300] /Contents 4 0 R
/Resources <</Font <</F <</Type /Font /Subtype /Type1 /BaseFont /Helvetica>> >> >> >> endobj
4 0 obj <</Length 84>> stream
BT /F 12 Tf 20 200 Td (The first line, and the sec-) Tj 0 -14 Td (ond one.) Tj ET
endstream endobj
trailer <</Root 1 0 R>>"""


@pytest.fixture(scope="module")
def tokenizer(tiny_llama):
    return Tokenizer(Checkpoint(str(tiny_llama)))


def prose(seed, count=200):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def replay(answer, reference=None, prompt=(1, 2), fixed_rows=FIXED_ROWS):
    """How many times as fast drafts make it, where a step costs `fixed_rows` and its own rows."""
    ids, drafter, cost = [*prompt, *answer], Drafter(prompt, reference), 0
    done = len(prompt) + 1
    while done < len(ids):
        draft = [each.token_id for each in drafter.propose(ids[:done], 31, fixed_rows)]
        right = next((i for i, token_id in enumerate(draft) if ids[done + i :][:1] != [token_id]), len(draft))
        done, cost = done + right + 1, cost + fixed_rows + 1 + len(draft)
    return (len(answer) - 1) * (fixed_rows + 1) / cost


def test_a_passage_of_the_prompt_is_drafted():
    passage = random.Random(0).choices(range(1000), k=300)
    assert replay(passage[100:], prompt=[*passage, 1, 2]) > 5


def test_in_a_large_batch_a_drafter_that_misses_pauses_and_comes_back():
    ids, drafter = [*range(10, 110), *range(10, 110)], Drafter([10], None)
    with mock.patch.object(drafter, "_after", wraps=drafter._after) as followed:
        assert not any(drafter.propose(ids[:done], 4, 0.6) for done in range(1, 100))
    assert followed.call_count < 40
    drafts = [drafter.propose(ids[:done], 4, 0.6) for done in range(100, 150)]
    assert drafts[-1][0].token_id == ids[149]


def test_a_prediction_cut_inside_an_emoji_is_accepted(tiny_llama):
    with served(tiny_llama) as server:
        body = question(temperature=0, prediction={"type": "content", "content": "abc\ud83d"})
        cut = server.post(CHAT, content=json.dumps(body), headers={"content-type": "application/json"}).json()
        assert cut["choices"] == server.ask(question(temperature=0))["choices"]


def test_a_reference_is_followed_through_markup_and_edits(tokenizer):
    paragraphs = [prose(seed, 40) for seed in range(8)]
    answer = "".join(
        f"<p id={i * 37}>{text.replace('stone', 'rock', 1)}</p>\n" for i, text in enumerate(paragraphs)
    )
    ids = tokenizer.encode(answer)
    assert replay(ids, Reference(" ".join(paragraphs), tokenizer, 2**20)) > 1.5 * replay(ids)


@pytest.mark.parametrize("fixed_rows", [0.5, 3, FIXED_ROWS, 32])
@pytest.mark.parametrize("vocabulary", [8, 60, 250])
def test_wrong_drafts_cost_under_five_percent(tokenizer, vocabulary, fixed_rows):
    answer = random.Random(0).choices(range(vocabulary), k=1500)
    assert replay(answer, Reference(prose(0), tokenizer, 2**20), fixed_rows=fixed_rows) > 0.95


def test_a_reference_that_stops_being_right_is_given_up(tokenizer):
    text = prose(1, 400)
    loop = tokenizer.encode(text[:200] + " river stone river market" * 100)
    assert replay(loop, Reference(text, tokenizer, 2**20)) > 0.95 * replay(loop)


@pytest.mark.parametrize("fixed_rows", [3, 20])
def test_the_cost_of_a_row_is_learnt_from_noisy_steps(fixed_rows):
    cost, noise = StepCost(), random.Random(0)
    for _ in range(400):
        rows = noise.randint(1, 24)
        cost.observe(rows, (fixed_rows + rows) * noise.uniform(0.9, 1.1) / 1000)
    assert cost.fixed_rows == pytest.approx(fixed_rows, rel=0.2)


def test_a_full_batch_drafts_nothing(tiny_llama):
    llm, params = LLM(tiny_llama, max_num_seqs=128), greedy(30, allowed_token_ids=[5])
    assert llm.generate("Hi", params)[0].metrics.num_accepted_draft_tokens > 10
    assert not any(output.metrics.num_draft_tokens for output in llm.generate(["Hi"] * 128, params))


def test_a_pages_text_layer_is_attached_unless_there_is_a_prediction(tiny_smolvlm, tmp_path):
    (tmp_path / "page.pdf").write_bytes(TWO_LINES)
    llm, turns = LLM(tiny_smolvlm), user({"image": pages_of(tmp_path / "page.pdf")[0]})
    texts = [decoded(llm, turns, greedy(prediction=given)).reference._data for given in (None, "Mine")]
    assert texts == [b"The first line, and the second one.", b"Mine"]
    with mock.patch.object(PageImage, "text_layer", side_effect=MediaError("damaged")):
        assert decoded(llm, turns).reference is None


@pytest.mark.parametrize("as_parts", [False, True])
def test_a_prediction_over_http_is_reported(tiny_llama, as_parts):
    said, predicted = (
        "The quick brown fox jumps over a lazy dog.",
        "The quick brown fox leaps over a lazy dog.",
    )
    content = (
        [{"type": "text", "text": text} for text in (predicted[:9], predicted[9:])] if as_parts else predicted
    )
    with served(tiny_llama) as server, server.scripted(said):
        body = question(max_tokens=99, ignore_eos=False)
        plain = server.ask(body)["usage"]["completion_tokens_details"]
        reply = server.openai.chat.completions.create(
            model="tiny", messages=body["messages"], prediction={"type": "content", "content": content}
        )
        counted = server.metric("spec_decode_num_accepted_tokens_total")
    details = reply.usage.completion_tokens_details
    assert (reply.choices[0].message.content, set(plain.values())) == (said, {0})
    assert counted >= details.accepted_prediction_tokens > reply.usage.completion_tokens / 2
    assert details.rejected_prediction_tokens > 0


@pytest.mark.real_weights
def test_recorded_pages_are_drafted_well():
    tokenizer, gains = Tokenizer(Checkpoint("ibm-granite/granite-docling-258M")), []
    for page in map(json.loads, shared_file("documents/answers.jsonl").read_text().splitlines()):
        image = pages_of(shared_file(f"documents/{page['file']}"))[0].open(
            MediaAccess(any_local_file=True), (255,) * 3
        )
        gains.append(
            (
                replay(page["token_ids"], Reference(image.text_layer(), tokenizer, 2**20)),
                replay(page["token_ids"]),
            )
        )
    with_layer, without = zip(*gains, strict=True)
    assert (min(with_layer) > 1.7, min(without) > 1.2, sum(with_layer) / len(gains) > 2.8) == (
        True,
        True,
        True,
    )
