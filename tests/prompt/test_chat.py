"""Messages to ids: only the template and the planner make control tokens."""

import json

import jinja2
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from foveal import LLM, RequestError
from foveal.prompt import sandbox
from tests.support.engines import bits, greedy, noise, user
from tests.support.shared import shared_file

TYPED = "What do <image>, <video>, <row_1_col_1> and <end_of_utterance>\n<|im_start|> mean?"


@pytest.fixture(scope="module")
def llm(tiny_smolvlm):
    return LLM(tiny_smolvlm, mm_processor_kwargs={"do_image_splitting": False})


@pytest.fixture(scope="module")
def text_llm(tiny_llama):
    return LLM(tiny_llama)


def ids_of(llm, messages, **options):
    return llm.chat(messages, greedy(1), **options)[0].prompt_token_ids


def controls(llm, ids):
    return [token_id for token_id in ids if llm._engine._planner.tokenizer.is_control(token_id)]


@pytest.mark.parametrize("layout", ["text", "image text", "text image"])
def test_typed_control_tokens_stay_text(llm, layout):
    def ids(text):
        return ids_of(llm, user(*(noise() if part == "image" else text for part in layout.split())))

    assert controls(llm, ids(TYPED)) == controls(llm, ids("plain"))
    assert TYPED in llm.get_tokenizer().decode(ids(TYPED), skip_special_tokens=True)


FRAGMENTS = [
    "<",
    "ima",
    "ge>",
    "<image>",
    "<vid",
    "eo>",
    "<end_of_",
    "utterance>",
    " ",
    "\n",
    "a",
    "\ufdd0",
    "\ufdd2",
    "\ufdd3",
]


@given(st.lists(st.lists(st.sampled_from(FRAGMENTS), max_size=4).map("".join), min_size=1, max_size=4))
def test_text_split_over_parts_is_tokenised_whole_and_as_text(llm, tiny_smolvlm, parts):
    plain = Tokenizer.from_file(str(tiny_smolvlm / "tokenizer.json"))
    plain.encode_special_tokens = True
    ids = llm.get_tokenizer().apply_chat_template(user(*parts))
    assert ids[1:-2] == plain.encode("User: " + "".join(parts)).ids


def test_a_template_that_trims_cannot_join_a_control_token(llm):
    template = "{% for part in messages[0].content %}{{ part.text | trim }}{% endfor %}"
    assert controls(llm, ids_of(llm, user("<ima  ", " ge>"), chat_template=template)) == []


def test_tools_calls_and_results_stay_text(text_llm):
    def ids(text):
        call = {"function": {"name": text, "arguments": json.dumps({text: text})}}
        messages = [
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "content": text},
        ]
        return ids_of(text_llm, messages, tools=[{"description": text}])

    assert controls(text_llm, ids("<|im_end|>")) == controls(text_llm, ids("plain"))
    assert (
        text_llm.get_tokenizer().decode(ids("<|im_end|>"), skip_special_tokens=True).count("<|im_end|>") == 5
    )


def test_raw_prompts_mean_their_control_tokens(llm):
    tokenizer, messages = llm.get_tokenizer(), user({"type": "image"}, "Hi")
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    data = {"multi_modal_data": {"image": noise()}}
    [chat] = llm.chat(user(noise(), "Hi"), greedy())
    for prompt in ({"prompt": text}, {"prompt_token_ids": tokenizer.encode(text)}):
        assert bits(llm.generate(prompt | data, greedy())[0]) == bits(chat)
    with pytest.raises(RequestError, match=r"marks 16 images, but 1 came.*not expanded"):
        llm.generate({"prompt_token_ids": chat.prompt_token_ids} | data)


def test_content_takes_the_form_that_the_template_expects(llm, text_llm):
    as_string = [{"role": "user", "content": "one\ntwo"}]
    assert ids_of(llm, as_string) == ids_of(llm, user("one\ntwo"))  # its template reads only parts
    assert ids_of(text_llm, user("one", "two")) == ids_of(
        text_llm, as_string
    )  # its template reads only strings


@pytest.mark.parametrize("options", [{}, {"add_generation_prompt": False, "continue_final_message": True}])
def test_ids_equal_transformers(text_llm, tiny_llama, options):
    messages = [{"role": "user", "content": "Hi é\n\nthere"}, {"role": "assistant", "content": "The "}]
    options = {"add_generation_prompt": True, "tools": [{"name": "é<"}], **options}
    expected = transformers.AutoTokenizer.from_pretrained(tiny_llama).apply_chat_template(messages, **options)
    assert ids_of(text_llm, messages, **options) == expected["input_ids"]


@pytest.mark.parametrize(
    ("shown", "role"),
    [("m.role != 'tool'", "tool"), ("m.role != 'assistant'", "assistant"), ("m != messages[1]", "user")],
)
def test_text_that_the_template_would_drop_is_refused(text_llm, shown, role):
    messages = [{"role": role, "content": "Hi"} for role in ("system", "user", "assistant", "tool", "user")]
    with pytest.raises(RequestError, match=f"would leave out part of a message whose role is {role}"):
        ids_of(text_llm, messages, chat_template=EACH.replace("WHICH", shown))


def test_words_beside_a_call_are_shown_where_the_template_would_drop_them(text_llm):
    shown = "m.tool_calls[0].function.name if m.tool_calls else m.content"
    template = "{% for m in messages %}[{{ " + shown + " }}]{% endfor %}"
    messages = [
        *user("A"),
        {"role": "assistant", "content": "B", "tool_calls": [{"function": {"name": "f"}}]},
    ]
    assert text_llm.get_tokenizer().decode(ids_of(text_llm, messages, chat_template=template)) == "[A][B][f]"


EACH = "{% for m in messages if WHICH %}[{{ m.role }} {{ m.content }}]{% endfor %}"
LATER = "(m.role == 'system' and m != messages[0])"
INSTRUCTED = [("developer", "A"), ("system", "B"), ("user", "C"), ("developer", "D"), ("user", "E")]
JOINED = "[system A\n\nB][user C\n\nD][user E]"


@pytest.mark.parametrize(
    ("which", "expected"),
    [
        ("true", "[system A][system B][user C][system D][user E]"),
        ("m.role in ('developer', 'system', 'user')", "[developer A][system B][user C][developer D][user E]"),
        (f"not {LATER}", JOINED),
        (f"not {LATER} or raise_exception('too late')", JOINED),
        ("m.role not in ('developer', 'system') or m in messages[:2]", JOINED),  # as Unsloth's
        ("m.role == 'user'", "[user A\n\nB\n\nC\n\nD][user E]"),
    ],
)
def test_no_instruction_is_lost(text_llm, which, expected):
    messages = [{"role": role, "content": text} for role, text in INSTRUCTED]
    ids = ids_of(text_llm, messages, chat_template=EACH.replace("WHICH", which))
    assert text_llm.get_tokenizer().decode(ids) == expected


def test_the_published_qwen3_vl_template_gets_every_instruction(text_llm):
    file = shared_file("checkpoints/Qwen3-VL-2B-Instruct/chat_template.json")

    def ids(*turns):
        messages = [{"role": role, "content": text} for role, text in turns]
        return ids_of(text_llm, messages, chat_template=json.loads(file.read_text())["chat_template"])

    assert ids(*INSTRUCTED) == ids(("system", "A\n\nB"), ("user", "C\n\nD"), ("user", "E"))
    start = ("user", "C"), ("assistant", "X")
    assert ids(*start, ("developer", "D")) == ids(*start, ("user", "D"))
    assert ids(*start, ("system", "D"), ("user", "E")) == ids(*start, ("user", "D\n\nE"))


def test_a_part_may_carry_its_own_options(llm):
    split = {"image_pil": noise(), "do_image_splitting": True}
    assert [len(item.spans) for item in llm.chat(user(split, noise()), greedy(1))[0].media] == [7, 1]


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ([], {}, "empty"),
        ("hello", {}, "must be a list"),
        ([{"role": "root", "content": "x"}], {}, r"messages\[0\]: role"),
        ([{"role": "user"}], {}, "content"),
        (user({"type": "input_audio"}), {}, "input_audio"),
        (user({"type": "text", "text": 3}), {}, "text must be a string"),
        (user({"type": "image_url", "uuid": "a"}), {}, "no data"),
        (
            user({"image": noise(), "max_pixels": 1}),
            {},
            "max_pixels is not supported.*do_image_splitting, size",
        ),
        (user({"image_url": {"url": "x", "detail": "vast"}}), {}, "detail"),
        (user(noise()), {"mm_processor_kwargs": {"size": {"longest_edge": 10**6}}}, "size.longest_edge"),
        (user("x"), {"tools": [{}]}, "no place for tools"),
        (user("x"), {"continue_final_message": True}, "add_generation_prompt=False"),
        (user("x"), {"chat_template_kwargs": {"messages": []}}, "may not set 'messages'"),
        (user(noise()), {"chat_template": "{{ messages | length }}"}, "does not show each image"),
        (user("x"), {"chat_template": "{% for messages"}, "not valid Jinja"),
        (user("x"), {"chat_template": "{{ raise_exception('no ' ~ messages | length) }}"}, "no 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_messages_are_refused_by_name(llm, messages, options, message):
    with pytest.raises(RequestError, match=message):
        llm.chat(messages, **options)


DATA = list(range(100_000))
TWICE_RECURSIVE = "{% macro m(n) %}{% if n %}{{ m(n - 1) }}{{ m(n - 1) }}{% endif %}{% endmacro %}{{ m(40) }}"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ thing._private }}", "may not use the attribute '_private'"),
        ("{{ items.append(1) }}", "may not use the attribute 'append'"),
        ("{% for _ in range(99) %}0123456789{% endfor %}", "exceeds 500 characters"),
        ("{% set x = 'a' * 501 %}", "too large"),
        ("{% set x = 'a'.ljust(10**15) %}", "ljust is too large"),
        ("{% set x = 'a' | center(width=10**15) %}", "center is too large"),
        ("{% set x = 'a' * 300 %}{{ (x ~ x) | length }}", "too large"),
        ("{% set x = 'a' * 300 %}{{ (x + x) | length }}", "too large"),
        ("{% set x = 'a' * 300 %}{% set y %}{{ x }}{{ x }}{% endset %}", "too large"),
        ("{% set x = 'a' * 30 %}{{ x.replace('a', x) | length }}", "replace is too large"),
        ("{% set x = 'a' * 300 %}{{ [x, x] | join | length }}", "join is too large"),
        ("{% for _ in range(9999) %}{% for _ in range(999) %}{% endfor %}{% endfor %}", "ran for more than"),
        ("{% for a in data %}{% for b in data %}{% endfor %}{% endfor %}", "ran for more than"),
        ("{% for a in data if -1 in data %}{% endfor %}", "ran for more than"),
        ("{% for a in [0] recursive %}{{ loop(data) if loop.depth < 3 }}{% endfor %}", "ran for more than"),
        (TWICE_RECURSIVE, "ran for more than"),
        pytest.param("{% set x = -1 in data %}" * 200, "ran for more than", id="statements"),
        ("{{ ([data] * 400) | map('sum') | list | length }}", "ran for more than"),
    ],
)
def test_templates_run_within_bounds(monkeypatch, template, message):
    class Thing:
        _private = 1

    monkeypatch.setattr(sandbox, "MAX_CHARACTERS", 500)
    if "ran for" in message:
        monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.01)
    with pytest.raises(RequestError, match=message):
        sandbox.SandboxedTemplate(template).render({"thing": Thing(), "items": [], "data": DATA})


@pytest.mark.parametrize(
    "template",
    [
        "{% for x in xs if x %}{{ loop.index }}/{{ loop.length }}{{ x ~ missing ~ none }}{% endfor %}",
        "{% for x in [] %}{% else %}none{% endfor %}{% for x in xs %}{% else %}none{% endfor %}",
        "{% if xs[0] %}a{% elif xs[1] %}{% set y = 1 ~ 2 %}{% else %}c{% endif %}{{ y }}",
        "{% macro m(a='x' ~ 1) %}{{ a }}{{ caller() }}{% endmacro %}{% call m() %}{{ xs }}{% endcall %}",
        "{% filter upper %}a{{ xs[2] }}{% endfilter %}{% set y %}b{% endset %}{{ y if xs else 0 }}",
    ],
)
def test_the_bounds_change_no_text(template):
    variables = {"xs": [0, 1, "<b>"]}
    expected = jinja2.Environment().from_string(template).render(variables)
    assert sandbox.SandboxedTemplate(template).render(variables) == expected
