"""Writes the mathematics within a line as LaTeX, from its glyphs' fonts, sizes and baselines."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import groupby

from foveal.documents.reading.rules import Rules
from foveal.media.layer.words import Word
from foveal.utils.boxes import around

FUNCTIONS = re.compile(
    r"(?:arc)?(?:sin|cos|tan)h?|cot|log|ln|exp|min|max|lim|sup|inf|det|dim|ker|deg|gcd|arg|Pr"
)
_NAMED = (
    "≤leq ≥geq ≠neq ≈approx ≡equiv ∼sim ≃simeq ≅cong ∝propto ≪ll ≫gg ∈in ∉notin ⊂subset ⊆subseteq ⊃supset "  # noqa: RUF001
    "∪cup ∩cap ∅emptyset ×times ·cdot ⋅cdot ±pm ∓mp ∘circ ◦circ ⊕oplus ⊗otimes ∧wedge ∨vee ¬neg ∀forall "  # noqa: RUF001
    "∃exists →to ←leftarrow ↦mapsto ⇒Rightarrow ⇔Leftrightarrow ∞infty ∂partial ∇nabla ∑sum ∏prod ∫int "
    "⋃bigcup ⋂bigcap ⨁bigoplus ⨂bigotimes √surd ⟨langle ⟩rangle 〈langle 〉rangle "  # noqa: RUF001
    "⊥perp ⊤top †dagger ℓell ℏhbar "  # noqa: RUF001
    "′prime …ldots ⋯cdots ⌊lfloor ⌋rfloor ⌈lceil ⌉rceil ϵepsilon εvarepsilon ϕphi φvarphi ϑvartheta λlambda "  # noqa: RUF001
    "ΛLambda ∆Delta µmu \\setminus"
)
_SIGNS = {each[0]: f"\\{each[1:]} " for each in _NAMED.split()}
_SIGNS |= {
    "\u2212": "-",
    "\u2217": "*",
    "‖": r"\|",
    "\u2225": r"\|",
    "\u2223": "|",
    "^": r"\wedge ",
    "~": r"\sim ",
}
_SIGNS |= {sign: f"\\{sign}" for sign in "{}%&#_$"}
_ACCENTS = {
    "\u0302": "hat",
    "\u0303": "tilde",
    "\u0304": "bar",
    "\u0307": "dot",
    "\u0308": "ddot",
    "\u20d7": "vec",
}
_ALPHABETS_BY_FONT = {"msbm|bbold|dsrom": "mathbb", "cmb?sy|symbols|rsfs|eusm": "mathcal", "euf": "mathfrak"}
_ALPHABETS_BY_NAME = {"DOUBLE-STRUCK": "mathbb", "SCRIPT": "mathcal", "FRAKTUR": "mathfrak", "BOLD": "mathbf"}
_SCRIPT_SIZE = 0.88


def is_small(word: Word, size: float) -> bool:
    return word.size < _SCRIPT_SIZE * size


def latex_of(words: Sequence[Word], size: float, baseline: float, rules: Rules) -> str:
    parts: list[str] = []
    for is_script, group in groupby(words, lambda word: is_small(word, size)):
        alike = list(group)
        parts += [_scripts(alike, size, baseline, rules)] if is_script else map(_atom, alike)
    text = re.sub(r"\\surd (\\?\w+)", r"\\sqrt{\1}", " ".join(part.strip() for part in parts))
    text = text.replace(". . .", r"\ldots").replace(r"\cdot \cdot \cdot", r"\cdots")
    text = text.replace("\u0338 =", r"\neq").replace(r"7 \to", r"\mapsto")  # TeX draws each as two glyphs.
    return re.sub(r"(\\[a-zA-Z]+) +(?=[a-zA-Z])| +", lambda found: f"{found[1]} " if found[1] else "", text)


def _scripts(words: list[Word], size: float, baseline: float, rules: Rules) -> str:
    upper = [word for word in words if word.baseline < baseline - 0.12 * size]
    lower = [word for word in words if word not in upper]
    over, under = (_smaller(each, rules) for each in (upper, lower))
    axis = around(word.box for word in words)._replace(
        top=baseline - 0.4 * size, bottom=baseline - 0.1 * size
    )
    if upper and lower and rules.across(axis):
        return rf"\frac{{{over}}}{{{under}}}"
    return f"_{{{under}}}" * bool(lower) + f"^{{{over}}}" * bool(upper)


def _smaller(words: list[Word], rules: Rules) -> str:
    main = max(words, key=lambda word: round(word.size), default=None)
    return latex_of(words, main.size, main.baseline, rules) if main else ""


def _atom(word: Word) -> str:
    def upright(found: re.Match[str]) -> str:
        if word.font.is_math or word.font.is_italic:
            return "".join(_letter(letter, word) for letter in found[0])
        if FUNCTIONS.fullmatch(found[0]):
            return f"\\{found[0]} "
        return f"\\{'mathbf' if word.font.is_bold else 'mathrm'}{{{found[0]}}}"

    def any_other(found: re.Match[str]) -> str:
        if found["name"]:
            return upright(found)
        letter = _letter(found[0][0], word)
        return f"\\{_ACCENTS[found['accent']]}{{{letter}}}" if found["accent"] else letter

    accents = "".join(_ACCENTS)
    parted = "".join(
        each if len(each := unicodedata.normalize("NFD", letter)) == 2 and each[1] in accents else letter
        for letter in word.text
    )
    return re.sub(f"(?P<name>[a-zA-Z]+)(?![{accents}])|.(?P<accent>[{accents}])?", any_other, parted)


def _letter(letter: str, word: Word) -> str:
    plain = unicodedata.normalize("NFKC", letter)
    if sign := _SIGNS.get(letter) or _SIGNS.get(plain):
        return sign
    if not plain.isalnum() or len(plain) > 1:
        return letter
    greek = re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (\w+)", unicodedata.name(plain, ""))
    if greek:
        return f"\\{greek[2].lower() if greek[1] == 'SMALL' else greek[2].title()} "
    alphabets = [each for part, each in _ALPHABETS_BY_NAME.items() if part in unicodedata.name(letter, "")]
    if plain.isalpha():
        fonts = _ALPHABETS_BY_FONT.items()
        alphabets += [each for part, each in fonts if re.search(part, word.font.name, re.IGNORECASE)]
    return f"\\{alphabets[0]}{{{plain}}}" if alphabets else plain
