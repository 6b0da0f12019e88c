"""What was filled into a form, or typed onto a page. It is drawn, but it is no part of the page's text."""

import ctypes
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pypdfium2
from pypdfium2 import raw

from foveal.media.layer.glyphs import Projection
from foveal.utils.boxes import Box

_UNSEEN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
_TICKED = (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON)
_TYPED = (raw.FPDF_FORMFIELD_TEXTFIELD, raw.FPDF_FORMFIELD_COMBOBOX)
_PASSWORD = 1 << 13


def fields_of(page: pypdfium2.PdfPage, projection: Projection) -> Iterator[tuple[Box, str]]:
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation, rect = raw.FPDFPage_GetAnnot(page, index), raw.FS_RECTF()
        try:
            text = "" if raw.FPDFAnnot_GetFlags(annotation) & _UNSEEN else _text(page.formenv, annotation)
            raw.FPDFAnnot_GetRect(annotation, rect)
        finally:
            raw.FPDFPage_CloseAnnot(annotation)
        if text.strip():
            yield projection.box(rect.left, rect.bottom, rect.right, rect.top), text


def _text(form: Any, annotation: Any) -> str:
    kind = raw.FPDFAnnot_GetSubtype(annotation)
    if kind == raw.FPDF_ANNOT_FREETEXT:
        return _string(partial(raw.FPDFAnnot_GetStringValue, annotation, b"Contents"))
    if kind != raw.FPDF_ANNOT_WIDGET:
        return ""
    field = raw.FPDFAnnot_GetFormFieldType(form, annotation)
    if field in _TICKED:
        return "☒" if raw.FPDFAnnot_IsChecked(form, annotation) else "☐"
    if field not in _TYPED or raw.FPDFAnnot_GetFormFieldFlags(form, annotation) & _PASSWORD:
        return ""
    # A menu may store a code for the option that it shows.
    for option in range(raw.FPDFAnnot_GetOptionCount(form, annotation)):
        if raw.FPDFAnnot_IsOptionSelected(form, annotation, option):
            return _string(partial(raw.FPDFAnnot_GetOptionLabel, form, annotation, option))
    return _string(partial(raw.FPDFAnnot_GetFormFieldValue, form, annotation))


def _string(get: Callable[[Any, int], int]) -> str:
    size = get(None, 0)
    buffer = (ctypes.c_ushort * (size // 2))()
    get(buffer, size)
    return bytes(buffer)[:-2].decode("utf-16-le", "replace")
