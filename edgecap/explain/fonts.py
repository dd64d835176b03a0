"""A font that has every character of a caption, so that no word is drawn as empty boxes."""

import os
import shutil
import subprocess

from PIL import ImageFont
from PIL.ImageFont import FreeTypeFont

from edgecap.errors import SettingError

_SIZE = 24  # any will do: the figure takes variants
_IN_NO_FONT = "\U0010ffff"


def font_for(text: str, path: str | os.PathLike[str] | None = None) -> FreeTypeFont:
    """The font at `path`. Without one, Pillow's own if that will do, and otherwise the one that fontconfig picks."""
    characters = set("".join(text.split()))
    if path is not None:
        font = _load(path)
    else:
        font = ImageFont.load_default(_SIZE)  # type: ignore[assignment]
        if _missing(font, characters) and shutil.which("fc-match"):
            pattern = "sans:charset=" + " ".join(f"{ord(character):x}" for character in sorted(characters))
            found = subprocess.run(["fc-match", "--format=%{file}", pattern], capture_output=True, check=False).stdout
            font = _load(os.fsdecode(found)) if found else font
    if missing := _missing(font, characters):
        where = "no font here has" if path is None else f"{os.fspath(path)!r} lacks"
        remedy = (
            "install one (for Chinese: apt install fontconfig fonts-noto-cjk), or name its file with --font (font=)"
        )
        raise SettingError(f"{where} {missing[:8]!r}; {remedy}")
    return font


def _load(path: str | os.PathLike[str]) -> FreeTypeFont:
    try:
        return ImageFont.truetype(os.fspath(path), _SIZE)
    except OSError as error:
        raise SettingError(f"cannot read the font {os.fspath(path)!r}: {error}") from error


def _missing(font: FreeTypeFont, characters: set[str]) -> str:
    """Those that look like the font's sign for a character that it lacks."""

    def look(character: str) -> tuple[float, bytes]:
        return font.getlength(character), bytes(font.getmask(character))

    lacking = look(_IN_NO_FONT)
    return "".join(character for character in sorted(characters) if look(character) == lacking)
