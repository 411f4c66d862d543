"""Fonts for users' names in figures. matplotlib's own has no Chinese, for one, and draws boxes in its place."""

from typing import NamedTuple

DEFAULT_FONT = "DejaVu Sans"


class Fonts(NamedTuple):
    families: list[str]
    """For matplotlib's `font.family`, which tries them in turn."""
    spellings: dict[int, str]
    """For `str.translate`: the code point of each character that no installed font has."""


def fonts_for(text: str) -> Fonts:
    from matplotlib import font_manager

    missing, families = {ord(char) for char in text if not char.isascii()}, [DEFAULT_FONT]
    upright = (
        font for font in font_manager.fontManager.ttflist if font.style == "normal" and font.weight in (400, "normal")
    )
    for font in sorted(upright, key=lambda font: (font.name != DEFAULT_FONT, font.name)):
        if missing and not font.name.startswith("Last Resort"):  # that one has a box for every character
            found = missing.intersection(font_manager.get_font(font.fname).get_charmap())
            families += [font.name] if found and font.name not in families else []
            missing -= found
    return Fonts(families, {code: f"<{code:04X}>" for code in missing})
