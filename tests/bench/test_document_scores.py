"""That the scorer of converted pages counts real errors, and only those."""

import dataclasses
import json

import pytest

from benchmarks.documents import build, score
from benchmarks.documents.compare import compare
from benchmarks.documents.content import Cell, read_html
from benchmarks.documents.latex import as_html

PLAIN = "<table><tr><th>Item<th>Old<th>New<tr><td>Tea<td>1<td>2<tr><td>Jam<td>3<td>4</table>"
MERGED = (
    "<table><tr><th rowspan=2>Item<th colspan=2>Price<tr><th>Old<th>New"
    "<tr><td>Tea<td>1<td>2<tr><td>Jam<td colspan=2>3</table>"
)
FORMULA = r"Since <math>x^2 + \gamma</math> is small, stop."


def pipes(*rows):
    lines = ["| " + row.replace(",", " | ") + " |" for row in rows]
    return "\n".join([lines[0], "|---" * (rows[0].count(",") + 1) + "|", *lines[1:]])


@pytest.mark.parametrize(
    ("page", "markdown"),
    [
        ("The office isn\u2019t “open”", '<!-- page 1 -->\n\n# THE o\ufb03ce *isn\'t* "open"'),
        ("in&shy;formation, well-known", "infor-\nmation, well-\nknown"),
        ("information, well-known", "infor- mation, wellknown"),
        ("re-cover and recover", "re-cover and recover"),
        ("a_b &lt;vector&gt; R&amp;D", r"a\_b \<vector> R&amp;D"),
        ("<pre>f(&lt;vector&gt;, $a$)</pre>", "```cpp\nf(<vector>, $a$)\n```"),
        ("see here", "see [here](https://example.org/7) ![Image](page-1.png)"),
        ("$5 or $6, \u22127, $ (8), -£9", r"$5 or \$6, -7, ($8), £-9"),
        ("in 1987.<sup>1</sup> So<sup>2</sup> on<sup>3</sup>", "in 1987.¹ So$^{2}$ on[^3]"),
        ("<ol start=4><li>Mix<ol type=a><li>well</ol><li>Bake</ol>", "4. Mix\n   - a. well\n5) Bake"),
        ("<p>☒ Food<p>☐ Drink", "- [x] Food\n- [ ] Drink"),
        ("<header>Top</header>One two<aside>Note</aside>", "Note\n\nOne two\n\nTop"),
        ("<svg><text>40</text><text>May</text></svg>Sales", "Sales ![May 40](a.png)"),
        ("سلام 도서관 7권", "\u200f\ufeb3\ufefc\ufee1 도서관 7권"),
        (FORMULA, r"Since $x^{2}+\gamma$ is small, stop."),
        (FORMULA, r"Since \(x^2\) is small, stop."),
        (FORMULA, "Since x2 + \u03b3 is small, stop."),
        (FORMULA + " Add 15%.", r"Since $$x$$ is small, stop. Add $15\%$."),
        (PLAIN, pipes(",,", "Item,Old,New", "Tea,1,2", "Jam,3,4")),
        (MERGED, MERGED),
        (MERGED, pipes("Item,Price,Price", "Item,Old,New", "Tea,1,2", "Jam,3,3")),
        (MERGED, pipes(",Price,", "Item,Old,New", "Tea,1,2", "Jam,,3")),
        (MERGED, pipes("Item,Price - Old,Price - New", "Tea,1,2", "Jam,3,3")),
    ],
)
def test_another_spelling_of_the_same_page_has_no_error(page, markdown):
    result = compare(read_html(page), markdown)
    assert not result.has_error, result


@pytest.mark.parametrize(
    ("page", "markdown", "invented", "missing"),
    [
        ("1,234 and 0.5", "1.234 and .5", "1.234 .5", "1,234 0.5"),
        ("\u22127 (412) 5% £3", "7 412 5 $3", "7 412 $", "-7 (412) % £"),
        ("include &lt;vector&gt; now", "include <vector> now", "", "vector"),
        ("one two", "one <!-- two -->", "", "two"),
        ("one two", "one two two", "two", ""),
        ("information on it", "infor mation onit", "infor mation onit", "information on it"),
        ("in 1987.<sup>1</sup>", "in 1987.1", "1987.1", "1987 1"),
        ("<ol start=4><li>Mix</ol>", "1. Mix", "1", "4"),
        ("<p>☒ Food", "- [ ] Food", "", "☒"),
        ("<header>Top</header>One", "One", "", "top"),
        ("Add 15 more", "Add $16$ more", "16", "15"),
        (FORMULA, "Since x2 99 is small, stop 2.", "99 2", ""),
        (FORMULA, "Since $x^2$ small, stop.", "", "is"),
        (PLAIN, pipes("Item,Old,New", "Tea,1,2", "Jam,3,3"), "3", "4"),
        (MERGED, pipes("Item,Price,Price", "Item,Old,New", "Tea,1,2", "Jam,3,3", ",3,"), "3", ""),
    ],
)
def test_wrong_words_are_counted(page, markdown, invented, missing):
    result = compare(read_html(page), markdown)
    assert sorted(result.invented.elements()) == sorted(invented.split())
    assert sorted(result.missing.elements()) == sorted(missing.split())


@pytest.mark.parametrize(
    ("page", "markdown", "wrong"),
    [
        (PLAIN, "Item Old New Tea 1 2 Jam 3 4", "Item Old New Tea 1 2 Jam 3 4"),
        (PLAIN, pipes("Item,Old,New", "Tea,2,1", "Jam,3,4"), "1 2"),
        (PLAIN, pipes("Item,Old,New", "Jam,3,4"), "Tea 1 2"),
        (PLAIN, pipes("Item,Old,New,", "Tea,,1,2", "Jam,,3,4"), "1 2 3 4"),
        (PLAIN, pipes("Item,Old,New", "Tea,,", "Jam,1,2", ",3,4"), "1 2 3 4"),
        (PLAIN, pipes("Item,Old New", "Tea,1 2", "Jam,3 4"), "Old New 1 2 3 4"),
        (MERGED, pipes("Item,Price,", ",Old,New", "Tea,1,", "Jam,3,2"), "2 3"),
    ],
)
def test_cells_out_of_their_row_or_column_are_counted(page, markdown, wrong):
    assert [cell.text for cell in compare(read_html(page), markdown).wrong_cells] == wrong.split()


def test_order_counts_the_words_that_must_move_and_not_the_missing():
    answer = read_html("<p>the cat sat down<p>the dog left")
    assert compare(answer, "the dog left\n\nthe cat sat down").misplaced == 3
    assert compare(answer, "cat sat the left").misplaced == 0


def test_a_formula_with_nothing_in_its_place_is_lost():
    assert compare(read_html(FORMULA), "Since is small, stop.").lost_formulas == 1


def test_an_answer_is_derived_from_latex():
    body = r"""\header{Top}{7} A \emph{fine} 5\% of $a < \pi$.\textsuperscript{1}\note{1}{Or so.}
    \begin{tabular}{lr}\toprule \multicolumn{2}{c}{Both} \\
    \midrule x & \textbf{2} \\ \bottomrule\end{tabular}"""
    answer = read_html(as_html(r"\begin{document}" + body))
    assert [(each.kind, " ".join(each.text.split())) for each in answer.passages] == [
        ("running", "Top 7"),
        ("body", "A fine 5% of"),
        ("formula", r"a < \pi"),
        ("body", ". 1"),
        ("aside", "1 Or so."),
        ("table", "Both x 2"),
    ]
    assert answer.tables == [[Cell(0, 0, 1, 2, "Both"), Cell(1, 0, 1, 1, "x"), Cell(1, 1, 1, 1, "2")]]
    with pytest.raises(ValueError, match="today"):
        as_html(r"\begin{document}\today")


def test_every_source_has_an_answer():
    answers = [build.answer(source) for source in build.PAGES.glob("*/*")]
    assert len(answers) == 24
    assert all(any(each.kind == "body" for each in answer.passages) for answer in answers)


def test_the_command_totals_pages_and_counts_those_that_were_named(tmp_path, capsys):
    pages = {"a": ("one 2", []), "b": ("one 2", ["doubt"]), "c": ("one 3", ["doubt"]), "d": (None, [])}
    answer, lines = json.dumps(dataclasses.asdict(read_html("one 2"))), []
    for name, (markdown, problems) in pages.items():
        (tmp_path / f"{name}.json").write_text(answer)
        if markdown:
            (tmp_path / f"{name}.md").write_text(markdown)
        lines.append(
            {"file": f"x/{name}.pdf", "page": 1, "source": "layer", "problems": problems, "seconds": 2}
        )
    (tmp_path / "a.scan.md").write_text("one 2")
    (tmp_path / "report").write_text("\n".join(map(json.dumps, lines)))

    score.main([str(tmp_path), str(tmp_path), "--report", str(tmp_path / "report"), "--verbose"])
    printed, scans = " ".join(capsys.readouterr().out.split()).split("1 of 4 scans")
    assert "c 2 1 1 1 1 100.0% layer, 2.0 s, named invented: 3 missing: 2" in printed
    assert "total 8 1 1 3 2 100.0% Words invented: 12.50%. Missing: 37.50%" in printed
    assert "Named: 1 of the 2 with an error, and 1 of the 2 without. Seconds: 8.0." in printed
    assert "Pages with an error: 0 of 1." in scans
