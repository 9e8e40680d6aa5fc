"""Font fallback for user-supplied text. matplotlib's default font lacks many scripts, and it searches no others."""

from functools import cache

from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font

DEFAULT_FAMILY = "DejaVu Sans"


def select_font_families(text: str) -> list[str]:
    """Return `DEFAULT_FAMILY`, then installed families with the glyphs of `text` that it lacks."""
    return list(dict.fromkeys([DEFAULT_FAMILY, *map(_find_font_family, text)]))


@cache
def _find_font_family(character: str) -> str:
    regular_fonts = (font for font in fontManager.ttflist if font.style == "normal" and font.weight == 400)
    # Last Resort has a placeholder glyph for every code point.
    families = {font.name for font in regular_fonts if not font.name.startswith("Last Resort")}
    for family in sorted(families, key=lambda name: (name != DEFAULT_FAMILY, "Sans" not in name, name)):
        if get_font(findfont(FontProperties(family=[family]))).get_char_index(ord(character)):
            return family
    return DEFAULT_FAMILY
