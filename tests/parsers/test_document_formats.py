"""The formats of Granite Docling v2 and PaddleOCR-VL."""

from hypothesis import given, settings
from hypothesis import strategies as st

from foveal.documents.reading.loops import find_loop
from foveal.parsers.by_model import DocLang, PaddleOcr
from foveal.parsers.elements import Box, Span

AT = "".join(f'<location value="{value}"/>' for value in (64, 128, 256, 384))
PAGE = (
    f'<doclang><heading>{AT}Nuts</heading><heading level="3">{AT}Kinds</heading>'
    f"<text>{AT}H<subscript>2</subscript>O is <bold>wet</bold> if <formula>a^2</formula> &lt; 3"
    "<![CDATA[ or <text>]]></text>"
    f'<list class="ordered"><ldiv><marker>a)</marker></ldiv>{AT}One<list><ldiv/>{AT}Inner</list>'
    f"<ldiv/><text>{AT}Two</text></list>"
    f"<table>{AT}<caption>{AT}Table 1</caption><ched/>Size<lcel/><nl/><fcel/>10<ecel/><nl/></table>"
    f'<picture><label value="logo"/>{AT}<description>A duck.</description><text>{AT}ACME</text></picture>'
    f'<code><label value="Python"/>{AT}<content>if a:\n  b</content></code>'
    f'<formula>{AT}E = mc^2</formula><text>{AT}<checkbox class="selected"/>Agreed</text>'
    f"<page_footer>{AT}7</page_footer></doclang>"
)


def test_a_page_of_doclang():
    found = DocLang().elements(PAGE)
    assert [(each.kind, each.level, each.marker, each.text) for each in found] == [
        ("title", 1, "", "Nuts"),
        ("heading", 2, "", "Kinds"),
        ("text", 1, "", "H2O is wet if a^2 < 3 or <text>"),
        ("list_item", 1, "a)", "One"),
        ("list_item", 2, "", "Inner"),
        ("list_item", 1, "2.", "Two"),
        ("table", 1, "", "Size 10 "),
        ("caption", 1, "", "Table 1"),
        ("picture", 1, "", "ACME"),
        ("code", 1, "", "if a:\n  b"),
        ("formula", 1, "", "E = mc^2"),
        ("checkbox", 1, "x", "Agreed"),
        ("page_footer", 1, "", "7"),
    ]
    assert {each.box for each in found} == {Box(0.125, 0.25, 0.5, 0.75)}
    assert {Span("2", script="sub"), Span("wet", is_bold=True), Span("a^2", is_math=True)} < {*found[2].spans}
    assert [(cell.is_header, cell.column_span) for cell in found[6].cells] == [
        (True, 2),
        (False, 1),
        (False, 1),
    ]
    assert found[9].language == "Python"


def test_a_page_that_was_cut_keeps_its_words_and_can_be_closed():
    cut = PAGE[: PAGE.index("Inner") + 3]
    assert DocLang().elements(cut)[-1].text == "Inn"
    assert DocLang().ways_on(cut) == ["</list>", "</list></list>"]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from([f"<{piece}" for piece in PAGE.split("<")] + ["word", "<ucel/>"]), max_size=50)
)
def test_any_jumble_of_tags_is_read(pieces):
    for element in DocLang().elements("".join(pieces)):
        assert "<location" not in element.text or "<![CDATA[" in "".join(pieces)


def test_empty_cells_are_no_loop_but_a_repeated_paragraph_is():
    assert find_loop("<table>" + "<ecel/>" * 90, "") is None
    assert find_loop(f"<text>{AT}The same few words come again and again.</text>" * 12, "")


def test_paddleocr_vl_writes_text_or_cells():
    (table,) = PaddleOcr().elements("<fcel>a<lcel><nl><fcel>1<fcel>2<nl>")
    assert [(cell.text, cell.column_span) for cell in table.cells] == [("a", 2), ("1", 1), ("2", 1)]
    assert [each.text for each in PaddleOcr().elements("One.\n\nTwo.")] == ["One.", "Two."]
