"""Turns the little LaTeX that the pages use into HTML, from which their answers are read."""

import html
import re

_ARGUMENT = r"\{((?:[^{}]|\{[^{}]*\})*)\}"
_FORMULA = re.compile(r"\$(.+?)\$|\\\[(.+?)\\\]", re.DOTALL)
_TABULAR = re.compile(r"\\begin\{tabular\}\{\w+\}(.*?)\\\\\s*\\bottomrule\s*\\end\{tabular\}", re.DOTALL)
_REPLACEMENTS = {
    r"\\(begin|end)\{(center|multicols)\}(\{\d\})?|\\(top|mid)rule|\\cmidrule\(lr\)\{.*?\}": " ",
    r"\\quad|\\small": " ",
    r"<td>\s*\\multicolumn\{(\d)\}\{\w\}" + _ARGUMENT: r"<td colspan=\1>\2",
    r"\\header" + _ARGUMENT * 2: r"<header>\1 \2</header>",
    r"\\footer" + _ARGUMENT: r"<footer>\1</footer>",
    r"\\note" + _ARGUMENT * 2: r"<aside>\1 \2</aside>",
    r"\\(?:headline|legend|section\*|subsection\*)" + _ARGUMENT: r"<div>\1</div>",
    r"\\textsuperscript" + _ARGUMENT: r"<sup>\1</sup>",
    r"\\(?:emph|textbf)" + _ARGUMENT: r"\1",
    r"\\%": "%",
    "--": "\N{EN DASH}",
    "``|''": '"',
}


def as_html(source: str) -> str:
    text = source.partition(r"\begin{document}")[2].partition(r"\end{document}")[0]
    text = _TABULAR.sub(_table, _FORMULA.sub(_formula, text))
    for pattern, replacement in _REPLACEMENTS.items():
        text = re.sub(pattern, replacement, text)
    if unknown := re.search(r"\\\w*", text):
        raise ValueError(f"The answer cannot be derived from a page that uses {unknown[0]}.")
    return text


def _formula(match: re.Match[str]) -> str:
    return "<math>" + html.escape(match[1] or match[2]).replace("\\", "&#92;") + "</math>"


def _table(match: re.Match[str]) -> str:
    rows = ("<tr><td>" + row.replace("&", "<td>") for row in match[1].split(r"\\"))
    return f"<table>{''.join(rows)}</table>"
