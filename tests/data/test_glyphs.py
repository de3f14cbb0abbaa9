"""`plsc dataset glyphs` and `words`, on small fonts that are made here."""

import zlib
from pathlib import Path

import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen

from plsc.commands import run
from plsc.data import open_dataset
from plsc.glyphs import packages, sets
from tests.training.runs import metrics, train

CHARACTERS = [chr(0x4E00 + number) for number in range(60)]
BLANK = CHARACTERS[0]
PLACEHOLDERS = CHARACTERS[1:3]
RARE = CHARACTERS[3]
USABLE = CHARACTERS[4:]
WORDS = [first + second for first in USABLE[:20] for second in USABLE[:20]]


def cells(character):
    """Each character fills its own cells of a 4x4 grid, and two corners."""
    bits = 0 if character in PLACEHOLDERS else ord(character) - 0x4E00
    return np.array([at in (0, 15) or bits >> (at - 1) & 1 for at in range(16)], bool).reshape(4, 4)


def write_font(file, characters, gap):
    def glyph(character):
        pen = TTGlyphPen(None)
        for down, across in np.argwhere(cells(character)) * 250 if character != BLANK else ():
            left = across + gap
            top = 1000 - down - gap
            right = left + 250 - 2 * gap
            bottom = top - 250 + 2 * gap
            pen.moveTo((left, top))
            for corner in ((right, top), (right, bottom), (left, bottom)):
                pen.lineTo(corner)
            pen.closePath()
        return pen.glyph()

    glyphs = {".notdef": glyph(BLANK), **{f"u{ord(each):x}": glyph(each) for each in characters}}
    font = FontBuilder(1000, isTTF=True)
    font.setupGlyphOrder(list(glyphs))
    font.setupCharacterMap({ord(each): f"u{ord(each):x}" for each in characters})
    font.setupGlyf(glyphs)
    font.setupHorizontalMetrics(dict.fromkeys(glyphs, (1000, gap)))
    font.setupHorizontalHeader(ascent=1000, descent=0)
    font.setupPost()
    font.save(file)


@pytest.fixture
def draw(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    training = [packages.Typeface(f"fonts-{number}", (f"{number}.ttf",)) for number in range(6)]
    for number in range(6):
        write_font(f"{number}.ttf", [each for each in CHARACTERS if each != RARE or number < 4], 8 * number)
    write_font("probe.ttf", CHARACTERS, 60)
    monkeypatch.setattr(sets, "TRAINING", training)
    monkeypatch.setattr(sets, "GALLERY", training[0])
    monkeypatch.setattr(sets, "WORD_LISTS", [packages.WordList("words", ("words.txt",))])
    unusable = [USABLE[0] * 5, USABLE[0] + BLANK, "AT&T"]
    Path("words.txt").write_text("".join(f"{word}\t3\n" for word in WORDS + unusable), encoding="utf-8")
    return lambda kind: run("dataset", [kind, "--output_dir=set", "--root=.", "--probe_fonts=probe.ttf"])


def names(dataset):
    return [dataset.class_names[label] for label in dataset.labels]


@pytest.mark.parametrize(
    ("kind", "texts", "one_in", "shown", "length"),
    [("glyphs", USABLE, 10, 6, 1), ("words", USABLE + WORDS, 100, 4, 4)],
)
def test_each_image_shows_its_class_and_probes_are_left_out(draw, kind, texts, one_in, shown, length):
    assert draw(kind) == 0
    training, gallery, probes = (
        open_dataset(f"set/{part}") for part in (".", "unseen/gallery", "unseen/probe")
    )
    left_out = sorted(text for text in texts if zlib.crc32(text.encode()) % one_in == 0)
    assert left_out and names(probes) == left_out
    assert names(gallery) == sorted(texts)
    assert names(training) == sorted([text for text in texts if text not in left_out] * shown)
    for dataset in (training, gallery, probes):
        pixels = dataset.images.load(range(len(dataset)), (32, 32 * length))[..., 0]
        inked = pixels.reshape(-1, 32, length, 32)[:, 5:27:7, :, 5:27:7].transpose(0, 2, 1, 3) > 127
        for text, found in zip(names(dataset), inked, strict=True):
            assert (found[: len(text)] == list(map(cells, text))).all() and not found[len(text) :].any()
    assert len({training.images.read(index) for index in range(shown)}) == shown


@pytest.mark.system
@pytest.mark.parametrize("recipe", ["glyphs", "words"])
def test_the_recipe_trains_on_its_set_and_is_scored(draw, recipe):
    assert draw(recipe) == 0
    flags = [f"--config_file={recipe}", "--data_dir=set", "--val_targets=unseen", "--output=run"]
    short = ["--train_num=60 steps", "--warmup_num=5 steps", "--batch_size=16", "--sample_ratio=1"]
    assert run("train", flags + short) == 0
    assert metrics(Path("run"))[-1]["validation"]["unseen"]["rank10"] > 0.5


@pytest.mark.system
def test_a_drawn_set_packs_and_trains_alike(draw):
    assert draw("words") == 0 and run("dataset", ["pack", "set", "--output_dir=packed"]) == 0
    runs = [
        train(Path(f"run-{name}"), data_dir=name, num_classes="null", train_num=3)
        for name in ("set", "packed")
    ]
    first, second = ([record["loss"] for record in metrics(each)] for each in runs)
    assert first == second


def test_missing_fonts_are_one_line_with_their_packages(tmp_path, capsys):
    assert run("dataset", ["words", f"--output_dir={tmp_path / 'set'}", f"--root={tmp_path}"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "apt-get install fonts-noto-cjk fonts-hanazono " in line and line.endswith("rime-essay")
    assert not any(tmp_path.iterdir())


def test_a_broken_font_and_a_full_folder_are_refused(draw, capsys):
    Path("probe.ttf").write_text("not a font")
    assert draw("glyphs") == 2 and "probe.ttf cannot be read as a font" in capsys.readouterr().err
    Path("set").mkdir()
    Path("set/mine.txt").touch()
    assert draw("glyphs") == 2 and "is not empty" in capsys.readouterr().err
