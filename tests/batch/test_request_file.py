import json
from contextlib import closing

from hypothesis import given
from hypothesis import strategies as st

from foveal.batch.request_file import RequestFile
from foveal.errors import RequestError
from tests.support.batch import request

IDS = st.sampled_from(["a", "b", "", "\0", "\ud800", "東京\u2028"])
# Each gives a line, the custom_id that can be read from it, and whether it is a request.
WHOLE = IDS.map(lambda name: (request(name), name, True))
CUT = st.tuples(IDS, st.integers(1, 100)).map(lambda drawn: (request(drawn[0])[: drawn[1]], None, False))
WRONG_FIELDS = [{"url": 1}, {"method": "GET"}, {"body": []}, {"body": None}, {"max_tokens": 1}]
WRONG = st.tuples(IDS, st.sampled_from(WRONG_FIELDS)).map(
    lambda drawn: (json.dumps(json.loads(request(drawn[0])) | drawn[1]), drawn[0], False)
)
OTHER = st.sampled_from(["[]", "null", '"a"', "NaN", "{}", request(1)]).map(lambda line: (line, None, False))


@given(st.lists(WHOLE | CUT | WRONG | OTHER, max_size=8))
def test_each_line_is_a_request_or_a_numbered_problem_and_no_id_comes_twice(tmp_path_factory, drawn):
    lines = [*drawn, (request("last"), "last", True)]
    path = tmp_path_factory.getbasetemp() / "requests.jsonl"
    path.write_text("\n".join(line for line, _, _ in lines))
    with closing(RequestFile(path)) as source:
        source.survey()
        rows = list(source.rows(lambda _: False))
    seen = set()
    for number, (row, (line, name, is_request)) in enumerate(zip(rows, lines, strict=True), 1):
        assert (row.number, row.custom_id) == (number, None if name in seen else name)
        if is_request and name not in seen:
            assert row.content == line.encode()
        else:
            assert isinstance(row.content, RequestError)
            assert str(row.content).startswith(f"Line {number}")
        seen.add(name)
