import httpx
import pytest

from foveal import ConfigError
from tests.support.server import serving_here


@pytest.mark.parametrize(
    ("model", "tag", "overrides", "is_kept"),
    [
        ("tiny_docling", "<doctag>", None, True),
        ("tiny_docling", "<doctag>", {"skip_special_tokens": True}, False),
        ("tiny_smolvlm", "<global-img>", None, False),
        ("tiny_smolvlm", "<global-img>", {"skip_special_tokens": False}, True),
    ],
)
def test_the_server_has_a_default_that_a_request_may_change(request, caplog, model, tag, overrides, is_kept):
    with serving_here(request.getfixturevalue(model), override_generation_config=overrides) as (service, url):

        def answer(**fields):
            messages, ids = [{"role": "user", "content": "Hi"}], [service.info.tokenizer.id_of(tag)]
            body = {"messages": messages, "max_tokens": 1, "allowed_token_ids": ids, **fields}
            return httpx.post(f"{url}/v1/chat/completions", json=body).json()["choices"][0]["message"][
                "content"
            ]

        assert answer() == tag * is_kept
        assert answer(skip_special_tokens=is_kept) == tag * (not is_kept)
    assert ("strips this answer's tags" in caplog.text) == (tag == "<doctag>")


def test_a_server_refuses_a_limit_that_no_request_would_get(tiny_smolvlm):
    overrides = {"max_new_tokens": 9}
    with (
        pytest.raises(ConfigError, match="send max_tokens"),
        serving_here(tiny_smolvlm, override_generation_config=overrides),
    ):
        pass
