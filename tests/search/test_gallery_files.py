"""A gallery file says whose its embeddings are and how they were made, or is checked, or is refused."""

import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from plsc.models.loading import load
from plsc.search.gallery import Gallery
from tests.evaluation.sets import LANDMARKS
from tests.people import command, picture, pixel_model, table, write_people

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def flags(**model):
    return f"--onnx_file {pixel_model('.', **model)} --mirror False"


def found(line):
    command(f"search {line} --output out.csv")
    return [row["identity"] for row in table("out.csv")]


def write_photo(path, person, shot, left):
    """Returns its line in a list of landmarks."""
    photo = np.full((120, 260, 3), 128, np.uint8)
    photo[4:116, left : left + 112] = picture(person, shot, 112)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(photo).save(path)
    return f"{path} {' '.join(map(str, (LANDMARKS + np.array([left, 4])).ravel()))}\n"


@pytest.mark.parametrize(
    ("pattern", "more", "expected"),
    [
        ("p{person}/{shot}.png", "", "p1"),
        ("p{person}.png", "", "p1"),
        ("york/p{person}/visit{shot}/0.png", "--class_depth 2", "york/p1"),
    ],
)
def test_a_folder_and_its_file_have_the_same_identities(pattern, more, expected):
    write_people("staff", range(3), range(2), pattern)
    write_people("guests", [7], [0], pattern)
    write_people("photos", [1], [5])
    command(f"inference {flags()} --image_path staff --output staff.npz")
    for gallery in ("staff", "staff.npz", "staff.npz --gallery guests"):
        assert found(f"{flags()} --gallery {gallery} --image_path photos {more}") == [expected]


@pytest.mark.parametrize(
    "recorded", [(), ("model", "mirror", "model_signature")], ids=["no record", "no alignment"]
)
def test_files_of_earlier_releases_open_if_they_are_this_models(recorded, capsys):
    write_people("staff", range(3), [0])
    write_people("photos", [1], [5])
    command(f"inference {flags()} --image_path staff --output new.npz")
    np.savez("old.npz", **{name: np.load("new.npz")[name] for name in ("paths", "embeddings", *recorded)})
    search = "--gallery old.npz --image_path photos"
    assert found(f"{flags()} {search}") == ["p1"]
    command(f"search {flags(first_op='Neg')} {search} --output out.csv", 2)
    os.rename("staff", "moved")
    command(f"search {flags()} {search} --output out.csv", 0 if recorded else 2)
    if not recorded:
        assert "--trust_gallery" in capsys.readouterr().err
    assert found(f"{flags()} {search} --trust_gallery") == ["p1"]


def test_aligned_faces_are_compared_only_with_aligned_faces(capsys):
    model = flags(size=(112, 112))
    lines = [write_photo(f"staff/p{person}/1.png", person, 0, 5) for person in range(3)]
    Path("staff.txt").write_text("".join(lines))
    Path("photos.txt").write_text(write_photo("photos/p0/1.png", 2, 1, 140))
    write_people("crops", [1], [1], side=112)
    command(f"inference {model} --image_path staff --landmarks staff.txt --output aligned.npz")
    command(f"inference {model} --image_path staff --output whole.npz")
    assert found(f"{model} --gallery aligned.npz --image_path photos --landmarks photos.txt") == ["p2"]
    assert found(f"{model} --gallery aligned.npz --image_path crops") == ["p1"]
    for wrong in ("aligned.npz", "aligned.npz --landmarks staff.txt", "whole.npz --landmarks photos.txt"):
        command(f"search {model} --image_path photos --output out.csv --gallery {wrong}", 2)
        assert "landmarks" in capsys.readouterr().err.splitlines()[-1]


def test_trust_keeps_a_recorded_alignment():
    model = load(pixel_model(".", (112, 112)), mirror=False)
    write_photo("photo.png", 0, 0, 40)
    gallery = Gallery(model)
    gallery.add("ann", [np.array(Image.open("photo.png"))], [LANDMARKS + np.array([40, 4])])
    gallery.save("gallery.npz")
    trusted = Gallery.load("gallery.npz", model, trust=True)
    trusted.add("bob", [picture(1, side=112)])
    trusted.save("gallery.npz")
    assert "landmarks" in Gallery.load("gallery.npz", model).search(["photo.png"])[0].problem


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [("ann/{shot}.png", ["ann"]), ("a/p{shot}/0.png", ["p0", "p1"])],
)
def test_a_file_without_a_root_has_an_identity_for_each_folder(pattern, expected):
    write_people("staff", [1], range(2), pattern)
    command(f"inference {flags()} --image_path staff --output new.npz")
    np.savez("old.npz", **{name: np.load("new.npz")[name] for name in ("paths", "embeddings")})
    assert Gallery.load("old.npz", load("Identity4.onnx", mirror=False)).identities == expected


def test_long_names_and_paths_take_only_their_own_room():
    model = load(pixel_model("."), mirror=False)
    gallery = Gallery(model)
    gallery.add("ann", [picture(0)] * 500)
    gallery.save("gallery.npz")
    before = os.path.getsize("gallery.npz")
    folder = "/".join(["d" * 200] * 10)
    write_people(folder, [1], [0])
    name = "\xe9" * 4000
    path = f"{folder}/p1/0.png"
    gallery.add(name, [path])
    gallery.save("gallery.npz")
    assert os.path.getsize("gallery.npz") < before + 30_000
    (match,) = Gallery.load("gallery.npz", model).search([path])[0]
    assert (match.identity, match.path) == (name, path)


def test_faces_are_aligned_at_the_models_own_size():
    write_photo("photo.png", 0, 0, 40)
    model = load(pixel_model(".", (112, 96)), mirror=False)
    aligned = model.embed(["photo.png"], [LANDMARKS + np.array([40, 4])])
    np.testing.assert_allclose(aligned, model.embed([picture(0, 0, 112)[:, 8:104]]), atol=1e-3)
