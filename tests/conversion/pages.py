"""What scripted pages say, and what became of them."""

import re

BOX = "<loc_0><loc_100><loc_250><loc_400>"


def numbered(page):
    return f"<text>{BOX}Page {getattr(page, 'number', 'one')}</text>"


def files_in(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and ".foveal" not in path.parts
    }


def texts_in(folder):
    """Each on one line, without its comments."""
    texts = {name: data.decode() for name, data in files_in(folder).items() if not name.endswith(".png")}
    return {name: " ".join(re.sub("<!--.*?-->", "", text).split()) for name, text in texts.items()}
