"""Values that lie just outside what a field, or the server's limits on media, allow."""

import json
from concurrent.futures import ThreadPoolExecutor

from tests.server.client import CHAT, data_url, image, picture, question, refusal, said, served, video
from tests.support.media_fixtures import counter_clip

NUMBERS = ["temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"]


def test_each_list_of_ids_ends_with_the_vocabulary_and_harms_no_neighbour(server):
    size, neighbour = server.service.vocab_size, question(image(), max_tokens=200)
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
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(server.text, neighbour)
        for field in fields:
            below, beyond, last, empty, long = (
                server.post(path, json=body).status_code
                for path, body in map(field, ([-1], [size], [size - 1], [], [70] * 20_000))
            )
            assert (below, beyond, last) == (400, 400, 200), field([])
            assert {empty, long} <= {200, 400}, field([])
    server.forget()
    assert running.result() == server.text(neighbour)


def test_a_number_that_parses_to_infinity_is_refused(server):
    for fields in [*({name: 0.125} for name in NUMBERS), {"logit_bias": {"1": 0.125}}]:
        body = json.dumps(question(**fields)).replace("0.125", "1e999")
        response = server.post(CHAT, content=body, headers={"Content-Type": "application/json"})
        assert refusal(response)["param"] in fields


def test_limits_on_media_hold_on_the_routes_for_embeddings(tiny_smolvlm):
    limits = {"max_pixels": 64 * 64, "max_frames": 8}
    with served(tiny_smolvlm, media_limits=limits, media_io_kwargs={"video": {"num_frames": 16}}) as server:

        def on_each_route(kind, part, url):
            bodies = {"/v1/embeddings": {"messages": said(part)}, "/pooling": {"messages": said(part)}}
            bodies["/encode"] = {f"{kind}_data": url}
            return [server.post(path, json=body) for path, body in bodies.items()]

        def with_image(width):
            return on_each_route("image", image(url := picture(0, width, 64)), url)

        def with_video(frames):
            return on_each_route("video", video(clip := counter_clip(frames)), data_url(clip))

        for send, most, limit in [(with_image, 64, "max_pixels"), (with_video, 8, "max_frames")]:
            assert [response.status_code for response in send(most)] == [200] * 3
            assert all(limit in refusal(response)["message"] for response in send(most + 1))
