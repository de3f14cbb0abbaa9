"""The fonts and word lists that the sets are drawn from, and the Debian packages that hold them."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from plsc.errors import UserError


@dataclass(frozen=True)
class Typeface:
    package: str
    files: tuple[str, ...]  # Several files hold different characters of one design.
    face: int = 0  # Which font of a .ttc collection.

    @property
    def name(self) -> str:
        return Path(self.files[0]).stem


@dataclass(frozen=True)
class WordList:
    """A text file whose lines each begin with a word."""

    package: str
    files: tuple[str]
    encoding: str = "utf-8"


def _typeface(package: str, folder: str, *files: str, face: int = 0) -> Typeface:
    return Typeface(f"fonts-{package}", tuple(f"usr/share/fonts/{folder}/{file}" for file in files), face)


_UN_CORE = ("Batang", "BatangBold", "Dinaru", "Dotum", "DotumBold", "Graphic", "Gungseo", "Pilgi")
_UN_EXTRA = ("Pen", "Pilgia", "Shinmun", "Taza", "Vada")

GALLERY = _typeface("noto-cjk", "opentype/noto", "NotoSansCJK-Regular.ttc")
TRAINING = (
    GALLERY,
    # Noto's faces 2 and 3 have the forms of mainland China and Taiwan, and face 0 those of Japan.
    _typeface("noto-cjk", "opentype/noto", "NotoSansCJK-Bold.ttc", face=3),
    _typeface("noto-cjk", "opentype/noto", "NotoSerifCJK-Regular.ttc", face=3),
    _typeface("noto-cjk", "opentype/noto", "NotoSerifCJK-Bold.ttc", face=2),
    _typeface("hanazono", "truetype/hanazono", "HanaMinA.ttf", "HanaMinB.ttf"),
    _typeface("babelstone-han", "truetype/babelstone", "BabelStoneHan.ttf"),
    _typeface("arphic-ukai", "truetype/arphic", "ukai.ttc"),
    _typeface("arphic-uming", "truetype/arphic", "uming.ttc"),
    _typeface("wqy-zenhei", "truetype/wqy", "wqy-zenhei.ttc"),
    _typeface("droid-fallback", "truetype/droid", "DroidSansFallbackFull.ttf"),
    _typeface("unifont", "opentype/unifont", "unifont.otf"),
    *(_typeface("unfonts-core", "truetype/unfonts-core", f"Un{name}.ttf") for name in _UN_CORE),
    *(_typeface("unfonts-extra", "truetype/unfonts-extra", f"Un{name}.ttf") for name in _UN_EXTRA),
)
# Many fonts borrow their outlines from one another. These three borrow from none of the above.
PROBES = (
    _typeface("cwtex-fs", "truetype/cwtex", "cwfs.ttf"),
    _typeface("kiloji", "truetype/kiloji", "kiloji.ttf"),
    _typeface("lexi-gulim", "truetype/lexi", "LexiGulim.ttf"),
)
WORD_LISTS = (
    WordList("enamdict", ("usr/share/edict/enamdict",), "euc_jp"),
    WordList("python3-jieba", ("usr/lib/python3/dist-packages/jieba/dict.txt",)),
    WordList("rime-essay", ("usr/share/rime-data/essay.txt",)),
)


def require_installed(root: Path, sources: Iterable[Typeface | WordList]) -> None:
    missing = {
        root / file: source.package
        for source in sources
        for file in source.files
        if not (root / file).is_file()
    }
    if missing:
        packages = " ".join(dict.fromkeys(missing.values()))
        raise UserError(f"{next(iter(missing))} is not installed; run: sudo apt-get install {packages}")
