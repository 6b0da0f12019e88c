"""LaTeX as MathML, which browsers draw themselves."""

from html import escape, unescape
from typing import Literal
from xml.etree.ElementTree import tostring

from latex2mathml.converter import convert_to_element

_LONGEST = 4000  # characters
_UNSAFE = ("href", "style", "class", "id", "src")


def mathml(latex: str, display: Literal["inline", "block"]) -> str:
    """LaTeX that cannot be parsed is shown as code."""
    as_code = f"<code>{escape(latex, quote=False)}</code>"
    if display == "block":
        as_code = f"<p>{as_code}</p>"
    if len(latex) > _LONGEST or "command" in latex or "\\def" in latex:  # Macros can expand without end.
        return as_code
    try:
        root = convert_to_element(latex, display=display)
    except Exception:  # The library's errors have no common type.
        return as_code
    # The library's own serialiser would let \text{<script>} through as a tag.
    for node in root.iter():
        node.text = node.text and unescape(node.text)
        node.attrib = {name: value for name, value in node.attrib.items() if name not in _UNSAFE}
    root.set("alttext", latex)
    return tostring(root, encoding="unicode", short_empty_elements=False)
