"""Prints the corpus: NAME.pdf, NAME.scan.pdf and the answer NAME.json, in FOLDER/seen and FOLDER/unseen.

On Debian it needs the packages chromium, texlive-latex-recommended, texlive-fonts-recommended, lmodern,
fonts-dejavu, fonts-liberation, fonts-crosextra-carlito, fonts-noto-core and fonts-noto-cjk.
"""

import argparse
import dataclasses
import json
import shutil
import subprocess
import tempfile
import zlib
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageFilter
import pypdfium2
from playwright.sync_api import Page, sync_playwright

from benchmarks.documents.content import Content, read_html
from benchmarks.documents.latex import as_html

PAGES = Path(__file__).parent / "pages"


def answer(source: Path) -> Content:
    """It comes from the source alone, so that no fault of a PDF's text layer can enter it."""
    text = source.read_text("utf-8")
    return read_html(as_html(text) if source.suffix == ".tex" else text)


def print_html(source: Path, tab: Page) -> bytes:
    style = (PAGES / "page.css").read_text("utf-8")
    tab.set_content(f"<!doctype html><style>{style}</style>{source.read_text('utf-8')}")
    return tab.pdf(prefer_css_page_size=True, print_background=True)


def print_latex(source: Path) -> bytes:
    commands = [["pdflatex", "-halt-on-error", source.name]]
    if source.read_text("utf-8").startswith("% Printed through dvipdfmx."):
        commands = [["latex", "-halt-on-error", source.name], ["dvipdfmx", "-p", "a4", source.stem]]
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(source, folder)
        shutil.copy(PAGES / "page.sty", folder)
        for command in commands:
            run = subprocess.run(command, cwd=folder, input="", capture_output=True, text=True)
            if run.returncode:
                raise SystemExit(f"{command[0]} failed on {source}:\n{run.stdout}{run.stderr}")
        return Path(folder, f"{source.stem}.pdf").read_bytes()


def scan(page: pypdfium2.PdfPage, target: Path) -> None:
    """Saves the page as an office scanner would: grey, askew, soft, noisy and compressed."""
    random = np.random.default_rng(zlib.crc32(target.name.encode()))
    dpi = int(random.choice([150, 175, 200]))
    skew = random.uniform(0.3, 1.2) * random.choice([-1, 1])
    picture = page.render(scale=dpi / 72).to_pil().convert("L")
    picture = picture.rotate(skew, PIL.Image.Resampling.BICUBIC, fillcolor=255)
    pixels = np.asarray(picture.filter(PIL.ImageFilter.GaussianBlur(0.5)))
    pixels = 20 + 0.88 * pixels + random.normal(0, 6, pixels.shape)
    PIL.Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(target, resolution=dpi, quality=55)


def build(source: Path, folder: Path, tab: Page) -> None:
    pdf = print_latex(source) if source.suffix == ".tex" else print_html(source, tab)
    folder.mkdir(parents=True, exist_ok=True)
    with pypdfium2.PdfDocument(pdf) as document:
        if len(document) != 1:
            raise SystemExit(f"{source} took {len(document)} pages. Are all the fonts installed?")
        scan(document[0], folder / f"{source.stem}.scan.pdf")
    (folder / f"{source.stem}.pdf").write_bytes(pdf)
    text = json.dumps(dataclasses.asdict(answer(source)), ensure_ascii=False, indent=1)
    (folder / f"{source.stem}.json").write_text(text, "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page()
        for source in sorted(PAGES.glob("*/*")):
            build(source, folder / source.parent.name, tab)


if __name__ == "__main__":
    main()
