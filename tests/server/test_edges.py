"""Values that lie just outside what a field allows."""

import json

from tests.server.client import CHAT, beside_a_running_answer, image, joined, question, refusal

NUMBERS = ["temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"]


def test_each_list_of_ids_ends_with_the_vocabulary_and_harms_no_neighbour(server):
    size, neighbour = server.service.info.vocab_size, question(image(), max_tokens=200)
    fields = [
        lambda ids: (CHAT, question(stop_token_ids=ids)),
        lambda ids: (CHAT, question(allowed_token_ids=ids)),
        lambda ids: (CHAT, question(logit_bias=dict.fromkeys(ids, 1))),
        lambda ids: ("/v1/completions", {"prompt": ids, "max_tokens": 1}),
        lambda ids: ("/generate", {"input_ids": ids, "sampling_params": {"max_new_tokens": 1}}),
        lambda ids: ("/v1/embeddings", {"input": ids}),
        lambda ids: ("/encode", {"input_ids": ids}),
        lambda ids: ("/detokenize", {"tokens": ids}),
    ]
    with beside_a_running_answer(server, neighbour) as running:
        for field in fields:
            below, beyond, last, empty, long = (
                server.post(path, json=body).status_code
                for path, body in map(field, ([-1], [size], [size - 1], [], [70] * 20_000))
            )
            assert (below, beyond, last) == (400, 400, 200), field([])
            assert {empty, long} <= {200, 400}, field([])
    server.forget()
    assert joined(running.result()) == server.text(neighbour)


def test_a_number_that_parses_to_infinity_is_refused(server):
    for fields in [*({name: 0.125} for name in NUMBERS), {"logit_bias": {"1": 0.125}}]:
        body = json.dumps(question(**fields)).replace("0.125", "1e999")
        response = server.post(CHAT, content=body, headers={"Content-Type": "application/json"})
        assert refusal(response)["param"] in fields
