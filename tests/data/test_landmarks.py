import json

import cv2
import numpy as np
import pytest

from plsc.commands import run
from plsc.data import GeneratedIdentities, ImageFiles, open_dataset
from plsc.data.formats.landmark_lists import read_landmarks
from plsc.data.images.sources import JoinedImages, SelectedImages
from plsc.data.landmarks import Landmarks
from plsc.errors import UserError
from tests.data.samples import write_files
from tests.evaluation import direct
from tests.evaluation.sets import LANDMARKS

NAMES = ["n1/0001_01.png", "n1/b c.png", "n2/0001_01.png"]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Smooth faces, each turned, enlarged and set in a photo; the faces, and their landmarks there."""
    root = tmp_path_factory.mktemp("photos") / "people"
    faces = []
    points = []
    for number, name in enumerate(NAMES):
        face = cv2.resize(direct.noisy_views(3, 1, 6)[number, 0], (112, 112), interpolation=cv2.INTER_CUBIC)
        matrix = cv2.getRotationMatrix2D((0, 0), 15 * number - 10, 1.5) + np.array([[0, 0, 150], [0, 0, 90]])
        direct.save_image(root / name, cv2.warpAffine(face, matrix, (480, 360)))
        faces.append(face)
        points.append((LANDMARKS @ matrix[:, :2].T + matrix[:, 2]).round(2))
    return root, np.array(faces), points


def words(values, gap=" "):
    return gap.join(map(str, np.ravel(values)))


BOX = "140 80 330 290"
FORMS = {
    "IJB": ("", lambda name, p: f"{name} {words(p)} 0.99"),
    "CelebA": ("3\nlefteye_x lefteye_y\n", lambda name, p: f"{name}   {words(p.round().astype(int), '  ')}"),
    "VGGFace2": ("NAME_ID,P1X,P1Y\n", lambda name, p: f'"{name[:-4]}",{words(p, ",")}'),
    "CASIA": ("", lambda name, p: f"people/{name}\t7\t{words(p, chr(9))}"),
    "RFW": ("", lambda name, p: f"/people/{name}\t7\t{words(p, chr(9))}"),
    "pandas": (",file,0,1,2,3,4,5,6,7,8,9\n", lambda name, p: f"0,{name},{words(p, ',')}"),
    "x first": ("image x1 x2 x3 x4 x5 y1 y2 y3 y4 y5\n", lambda name, p: f"{name} {words(p.T)}"),
    "face2rec": ("", lambda name, p: "\t".join(["0", name, "7", *BOX.split(), *words(p.T).split()])),
    "box and score": ("\ufeff", lambda name, p: f".\\{name.replace('/', chr(92))} {BOX} 0.9 {words(p)}\r"),
    "decimal commas": ("", lambda name, p: f"{name};{words(p, ';').replace('.', ',')}"),
    "RetinaFace": (
        "",
        lambda name, p: (
            f"# {name}\n{BOX} {words(np.c_[p, np.zeros(5)])} 0.8\n{BOX} "
            f"{words(np.c_[p / 4, np.zeros(5)])} 0.3"
        ),
    ),
}


def write_list(file, form, points):
    header, line = FORMS[form]
    file.write_text(header + "\n".join(map(line, NAMES, points)), encoding="utf-8")
    return file


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_faces_back(photos, form, tmp_path):
    root, faces, points = photos
    aligned = Landmarks([write_list(tmp_path / "list", form, points)]).aligned(ImageFiles.of(NAMES, root))
    assert np.abs(aligned.load(range(3), 112) - faces.astype(int))[:, 2:-2, 2:-2].mean() < (
        2 if form == "CelebA" else 0.6
    )


def test_packing_keeps_the_aligned_pixels_and_whole_photos_draw_a_warning(photos, tmp_path, capsys):
    root, _, points = photos
    file = write_list(tmp_path / "list", "IJB", points)
    assert run("dataset", ["pack", str(root), f"--landmarks={file}", f"--output_dir={tmp_path}/set"]) == 0
    expected = Landmarks([file]).aligned(ImageFiles.of(NAMES, root)).load(range(3), 112)
    assert np.array_equal(open_dataset(tmp_path / "set").images.load(range(3), 112), expected)
    assert "whole photo" not in capsys.readouterr().err
    assert (
        run("dataset", ["inspect", str(root)]) == 0
        and "is 480x360, and looks like a whole photo" in capsys.readouterr().err
    )


def test_the_flag_takes_several_files(photos, tmp_path, capsys):
    root, _, points = photos
    files = [tmp_path / f"{number}.txt" for number in range(3)]
    for file, name, own in zip(files, NAMES, points, strict=True):
        file.write_text(f"{name} {words(own)}")
    a, b, c = map(str, files)
    for arguments in (
        [str(root), "--landmarks", a, b, "--landmarks", c],
        ["--landmarks", f"{a},{b}", c, str(root)],
    ):
        assert run("dataset", ["inspect", "--json", *arguments]) == 0
        assert json.loads(capsys.readouterr().out)["sizes"] == {"112x112": 3}


def test_several_sets_and_parts_of_them_are_aligned(photos, tmp_path):
    root, _, points = photos
    landmarks = Landmarks([write_list(tmp_path / "list", "IJB", points)])
    expected = landmarks.aligned(ImageFiles.of(NAMES, root)).load(range(3), 112)
    joined = JoinedImages([ImageFiles.of(NAMES[:1], root), ImageFiles.of(NAMES[1:], root)])
    some = SelectedImages(joined, np.array([2, 0]))
    assert np.array_equal(landmarks.aligned(some).load(range(2), 112), expected[[2, 0]])
    with pytest.raises(UserError, match="is for image files"):
        landmarks.aligned(JoinedImages([joined, GeneratedIdentities(2).images]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"n1/a.png {words(LANDMARKS / 14)}", "n2/a.png: it has no landmarks"),
        (f"a.png {words(LANDMARKS / 14)}", "those of .a. belong to .*n1/a.png"),
        (f"n1/a.png {words(LANDMARKS)}\nn2/a.png 1 2 3", "line 2: expected an image and ten numbers"),
        (f"n1/a.png {words(LANDMARKS / 112)}", "give them in pixels"),
        (f"n1/a.png {words(range(10))}", "not in the order of a face"),
        (f"n1/a.png {words(LANDMARKS.T)}", "not in the order of a face.*add a header"),
        (f"n1/a.png 7 7 7 {words(LANDMARKS)}", "no known list has its 13 numbers"),
        (f"n1/a.png {words(LANDMARKS + 500)}\nn2/a.png {words(LANDMARKS)}", "all lie outside"),
        (f"n1/a.png 1 {words(LANDMARKS)} 1\nn2/a.png n/a {words(LANDMARKS)} 1", "line 2: it has 11 numbers"),
        ("", "expected lines"),
    ],
)
def test_refusals(text, message, tmp_path):
    (write_files(tmp_path, ["n1/a.png", "n2/a.png"]) / "list").write_text(text)
    with pytest.raises(UserError, match=message):
        Landmarks([tmp_path / "list"]).aligned(ImageFiles.of(["n1/a.png", "n2/a.png"], tmp_path)).load(
            [0, 1], 8
        )


def test_seven_points_are_no_box_and_five(tmp_path):
    (tmp_path / "marks.txt").write_text("a.png 31 52 45 52 66 52 80 52 56 72 42 92 71 92\n")
    with pytest.raises(UserError, match="seven points"):
        read_landmarks(tmp_path / "marks.txt")
