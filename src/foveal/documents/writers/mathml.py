"""LaTeX as MathML, which browsers draw themselves."""

import re
from html import escape, unescape
from typing import Literal
from xml.etree.ElementTree import tostring

from latex2mathml.converter import convert_to_element

_LONGEST = 4096  # characters
# A macro can grow without bound, and the others hide what they hold.
_REFUSED = re.compile(
    r"\\(?:def|\w*command|\w*environment|DeclareMathOperator|[hv]?phantom|href|style|class)"
)
# The first kinds are unknown to the converter, and it would number the lines of the last.
_ALIGNED = re.compile(r"(\\(?:begin|end))\s*\{(?:aligned|gathered|gather\*?|eqnarray\*?|align)\}")
_ATTRIBUTES = frozenset(
    {"accent", "columnalign", "display", "displaystyle", "fence", "form", "largeop", "linethickness"}
    | {"lspace", "mathvariant", "maxsize", "minsize", "movablelimits", "notation", "rspace", "scriptlevel"}
    | {"stretchy", "width", "xmlns"}
)
_CHARACTER = re.compile(r"&#x[0-9A-Fa-f]+;")


def mathml(latex: str, display: Literal["inline", "block"]) -> str:
    """LaTeX that cannot be drawn is shown as code."""
    as_code = f"<code>{escape(latex, quote=False)}</code>"
    return to_mathml(latex, display) or (f"<p>{as_code}</p>" if display == "block" else as_code)


def to_mathml(latex: str, display: Literal["inline", "block"]) -> str | None:
    """None if it cannot be drawn as it was meant."""
    if len(latex) > _LONGEST or _REFUSED.search(latex):
        return None
    known = _ALIGNED.sub(r"\1{align*}", re.sub(r"(?<!\\)%", r"\\%", latex))  # % would begin a comment
    if "\\begin" not in known and "\\\\" in known and "\\substack" not in known:
        known = rf"\begin{{align*}}{known}\end{{align*}}"
    try:
        root = convert_to_element(known, display=display)
        # The library's own serialiser would let \text{<script>} through as a tag.
        for node in root.iter():
            node.attrib = {name: value for name, value in node.attrib.items() if name in _ATTRIBUTES}
            node.text = _CHARACTER.sub(lambda found: unescape(found[0]), node.text or "")
            if re.match(r"\\\w", node.text):  # a command that it does not know
                return None
        root.set("alttext", latex)
        return tostring(root, encoding="unicode", short_empty_elements=False)
    except Exception:  # The library's errors have no common type.
        return None
