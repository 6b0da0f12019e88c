"""Small PDFs, written by hand."""

import hashlib
import io

import pikepdf
import pypdfium2

HELVETICA = "<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>"
PASSWORD = "sesame"
_PADDING = bytes.fromhex("28bf4e5e4e758a4164004e56fffa01082e2e00b6d0683e802f0ca9fe6453697a")


def stream(content, entries=""):
    content = content.decode("latin-1") if isinstance(content, bytes) else content
    return f"<<{entries}/Length {len(content)}>>\nstream\n{content}\nendstream"


def written_pdf(
    content="BT /F1 24 Tf 72 700 Td (Order 5521) Tj ET",
    *,
    size=(612, 792),
    font=HELVETICA,
    catalog="",
    page="",
    resources="",
    trailer="",
    objects=(),
):
    """One page. `objects` are numbered from 5."""
    box = f"/MediaBox[0 0 {size[0]:f} {size[1]:f}]"
    bodies = [
        f"<</Type/Catalog/Pages 2 0 R{catalog}>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        f"<</Type/Page/Parent 2 0 R{box}/Contents 4 0 R/Resources<</Font<</F1 {font}>>{resources}>>{page}>>",
        stream(content),
        *objects,
    ]
    text, table = "%PDF-1.7\n", f"xref\n0 {len(bodies) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(bodies, 1):
        table += f"{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n{body}\nendobj\n"
    end = f"trailer\n<</Size {len(bodies) + 1}/Root 1 0 R{trailer}>>\nstartxref\n{len(text)}\n%%EOF"
    return (text + table + end).encode("latin-1")


def text_pdf(*texts):
    """A small page for each text."""
    with pypdfium2.PdfDocument.new() as whole:
        for text in texts:
            data = written_pdf(f"BT /F1 20 Tf 4 30 Td ({text}) Tj ET", size=(180, 72))
            with pypdfium2.PdfDocument(data) as single:
                whole.import_pages(single)
        whole.save(file := io.BytesIO())
    return file.getvalue()


def portfolio(files, pages=1, is_marked=True):
    """Without its mark, it is a plain PDF with attachments."""
    with pikepdf.new() as document:
        for _ in range(pages):
            document.add_blank_page()
        for index in range(files):
            document.attachments[f"{index}.pdf"] = written_pdf()
        if is_marked:
            document.Root.Collection = pikepdf.Dictionary()
        document.save(file := io.BytesIO())
    return file.getvalue()


def locked_pdf(password=PASSWORD):
    """A blank page, under the standard security handler's revision 2."""
    owner, permissions = bytes(32), (-4).to_bytes(4, "little", signed=True)
    key = hashlib.md5((password.encode() + _PADDING)[:32] + owner + permissions + b"id").digest()[:5]
    handler = f"<</Filter/Standard/V 1/R 2/P -4/O<{owner.hex()}>/U<{_rc4(key, _PADDING).hex()}>>>"
    return written_pdf("", objects=[handler], trailer="/Encrypt 5 0 R/ID[(id)(id)]")


def _rc4(key, data):
    state, j = list(range(256)), 0
    for i in range(256):
        j = (j + state[i] + key[i % len(key)]) % 256
        state[i], state[j] = state[j], state[i]
    result, j = bytearray(), 0
    for i, byte in enumerate(data, 1):
        j = (j + state[i]) % 256
        state[i], state[j] = state[j], state[i]
        result.append(byte ^ state[(state[i] + state[j]) % 256])
    return result


def large_invoice(total="1000"):
    """Of 17 MiB. The total lies between the blocks that earlier releases hashed."""
    content = f"{' ' * 3900}BT /F1 24 Tf 72 50 Td (Total {total}) Tj ET"
    return written_pdf(content, size=(400, 100), objects=[stream(" " * 17 * 2**20)])
