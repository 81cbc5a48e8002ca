"""Boards as PNG files."""

import io
from functools import cache

from PIL import Image, ImageDraw

Look = tuple[str, str, str]  # the ground's colour, and the shape and colour of what stands on it


def picture(cells: list[str], looks: dict[str, Look], cell_pixels: int) -> bytes:
    image = Image.new("RGB", (len(cells[0]) * cell_pixels, len(cells) * cell_pixels))
    for row, symbols in enumerate(cells):
        for column, symbol in enumerate(symbols):
            image.paste(_tile(looks[symbol], cell_pixels), (column * cell_pixels, row * cell_pixels))
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()


@cache
def _tile(look: Look, pixels: int) -> Image.Image:
    ground, shape, colour = look
    tile, margin = Image.new("RGB", (pixels, pixels), ground), pixels // 6
    pen = ImageDraw.Draw(tile)
    pen.rectangle((0, 0, pixels, pixels), outline="gray")
    if shape:
        getattr(pen, shape)((margin, margin, pixels - margin, pixels - margin), fill=colour)
    return tile
