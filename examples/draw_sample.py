"""Draws the picture that `make demo` asks about: python examples/draw_sample.py OUT.png"""

import sys
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

picture = Image.new("RGB", (1024, 512), "skyblue")
pen = ImageDraw.Draw(picture)
pen.rectangle((0, 380, 1024, 512), "forestgreen")
pen.ellipse((840, 30, 970, 160), "gold")
pen.rectangle((200, 220, 460, 420), "firebrick")
pen.polygon([(170, 220), (330, 90), (490, 220)], "dimgray")
pen.rectangle((305, 320, 360, 420), "saddlebrown")
for left in (225, 385):
    pen.rectangle((left, 255, left + 50, 305), "lightyellow", "black", 3)
pen.rectangle((675, 280, 710, 420), "saddlebrown")
pen.ellipse((600, 140, 785, 320), "darkgreen")
pen.text((512, 468), "WELCOME HOME", "white", ImageFont.load_default(52), anchor="mm")

path = Path(sys.argv[1])
path.parent.mkdir(parents=True, exist_ok=True)
picture.save(path)
