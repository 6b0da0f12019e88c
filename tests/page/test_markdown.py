"""Formatting shows all that a model wrote, and nothing of it comes alive."""

import re
from html import unescape
from unittest import mock
from xml.etree import ElementTree

import pytest

from foveal.errors import RequestError
from foveal.media.cancellation import is_cancelled
from foveal.server.routes.render import markdown
from foveal.server.routes.render.markdown import to_html


def shown(text, **options):
    """With each item's marker, as the page's style draws it."""
    html = re.sub(r'<li data-marker="(.*?)".*?>\s*', r"\1 ", to_html(text, **options))
    return " ".join(unescape(re.sub("<.*?>", "", html)).split())


def formula(text):
    return ElementTree.fromstring(re.search("<math.*</math>", to_html(text), re.DOTALL)[0])


def tags(tree):
    return [node.tag.rpartition("}")[2] for node in tree.iter()]


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("<b onclick=x>a</b>", "&lt;b onclick=x&gt;a&lt;/b&gt;"),
        ("![<i>](https://example.com/a.png)", "[Picture: &lt;i&gt;]"),
        *(
            (f"[a]({to})", f"[a]({to})")
            for to in ("javascript:x", "data:image/png;base64,AA", "/health", "//example.com")
        ),
        (
            "[a](https://example.com)",
            '<a href="https://example.com" target="_blank" rel="noopener noreferrer">a</a>',
        ),
        ("a\nb", "a<br>\nb"),
        ("**Total**: *5*, _six_ and ~~7~~", "<strong>Total</strong>: <em>5</em>, <em>six</em> and <s>7</s>"),
        ("这是**重点**内容", "这是<strong>重点</strong>内容"),
        ("**2*3*4**", "<strong>2*3*4</strong>"),
        ("1284500.", "1284500."),
    ],
)
def test_markdown_gives_only_safe_html(text, html):
    assert to_html(text) == f"<p>{html}</p>\n"


@pytest.mark.parametrize(
    "text",
    [
        *("42.", "7)", "1284500. That is the total.", "-", "+", "#", ">", "Yes.\n\n12."),
        *("1. a\n5. b\n9. c", "3) a\n2) b\n2) c", "007. Bond", "12\n+ 30\n- 5"),
        *(
            "2*3*4",
            "2**3**2",
            "(a+b)*(c+d)*(e)",
            "a*-1*b",
            "π*δ*δ",
            "src/*/a/*.py",
            "__init__",
            "____ or ____",
        ),
        *(">5 mm", "> 5 mm", ">= a", r"\\host\*.txt", r"C:\_a\[1]", "&amp; &#65;", "x\n==="),
        *("[1]: https://example.com/", "$5 and $10", "$5-$10", "5$/10$", "$HOME/$USER", "US$ 5 or US$ 6"),
    ],
)
def test_no_sign_or_number_of_an_answer_is_lost(text):
    assert shown(text) == " ".join(text.split())


def test_lists_quotations_and_code_are_still_formatted():
    assert shown("- a\n* b") == "• a • b"
    assert re.findall(r'value="(\d+)"', to_html("1. a\n5. b\n9. c")) == ["1", "5", "9"]
    assert to_html("> Said.") == "<blockquote>\n<p>Said.</p>\n</blockquote>\n"
    assert to_html("```x = <1>\ny\n```") == "<pre><small>x = &lt;1&gt;</small><code>y\n</code></pre>\n"


@pytest.mark.parametrize("prefix", ["", "> "])
def test_a_row_keeps_the_cells_that_its_header_lacks(prefix):
    rows = ["| a | b |", "|---|---|", r"| 1 | 2 | **3** | 4\|5 |", "6 | 7 | 8", "| 9 |", "|| 10 |"]
    html = to_html("\n".join(prefix + row for row in rows))
    cells = [re.findall("<t[dh]>(.*?)</t[dh]>", row) for row in html.split("</tr>")[:-1]]
    assert cells == [
        ["a", "b"],
        ["1", "2", "<strong>3</strong>", "4|5"],
        ["6", "7", "8"],
        ["9", ""],
        ["", "10"],
    ]


@pytest.mark.parametrize(
    ("text", "display", "tag", "characters"),
    [
        (r"So $\frac{a}{2}$.", "inline", "mfrac", "a2"),
        (r"\(x_1 * y_1 * z\)", "inline", "msub", "x1*y1*z"),
        ("G$_{R}$s", "inline", "msub", "R"),
        ("10$^3$", "inline", "msup", "3"),
        ("$$x^2$$", "block", "msup", "x2"),
        ("So:\n\\[\na\n+ b\n\\]\nEnd.", "block", "mo", "a+b"),
        ("$50% + 3$", "inline", "mn", "50%+3"),
        (r"$$\begin{align}a&=b\\c&=d\end{align}$$", "block", "mtable", "a=bc=d"),
        (r"$$a&=b\\c&=d$$", "block", "mtable", "a=bc=d"),
    ],
)
def test_a_formula_becomes_mathml_with_its_own_characters(text, display, tag, characters):
    tree = formula(text)
    assert (tree.get("display"), "".join(tree.itertext())) == (display, characters)
    assert tag in tags(tree)


def test_markup_in_a_formula_stays_text():
    tree = formula(r'$\text{<img/src="x">&#x3C;b>} \color{white}{a} \hspace{" onclick="x}$')
    assert set(tags(tree)) <= {"math", "mrow", "mtext", "mstyle", "mi", "mspace"}
    assert '<img/src="x">' in "".join(tree.itertext())
    assert {name for node in tree.iter() for name in node.attrib} <= {"display", "width", "alttext"}


@pytest.mark.parametrize(
    "latex", [r"\unknown{x}", r"\left(" * 600, "{" * 2000, r"\def\a{\a\a}\a", r"\phantom{1}2", r"\href{a}{b}"]
)
def test_a_formula_that_cannot_be_drawn_is_shown_as_it_was_written(latex):
    assert to_html(f"${latex}$") == f"<p><code>${latex}$</code></p>\n"


def test_formatting_stops_when_its_client_has_left_or_its_time_is_up():
    token = is_cancelled.set(mock.Mock(side_effect=[False, False, True]))
    with pytest.raises(RequestError, match="cancelled"):
        to_html("*a* " * 10)
    is_cancelled.reset(token)
    with mock.patch.object(markdown, "_MAX_SECONDS", -1), pytest.raises(RequestError, match="took more than"):
        to_html("a")
