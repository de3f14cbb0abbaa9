import tracemalloc

import cv2
import numpy as np
import pytest

from plsc.data.images.alignment import similarity_transform
from plsc.errors import UserError
from plsc.evaluation import Options, ijb_files, open_target
from tests.evaluation import direct
from tests.evaluation.sets import LANDMARKS, write_ijb


def umeyama(source):
    centred = source - source.mean(0)
    target = LANDMARKS - LANDMARKS.mean(0)
    u, singular, vt = np.linalg.svd(target.T @ centred)
    signs = np.array([1, np.sign(np.linalg.det(u @ vt))])
    linear = (u * signs) @ vt * (singular @ signs) / np.square(centred).sum()
    return np.column_stack([linear, LANDMARKS.mean(0) - linear @ source.mean(0)])


def test_alignment_is_umeyamas_and_never_reflects():
    for landmarks in [*np.random.default_rng(0).uniform(0, 300, (20, 5, 2)), LANDMARKS * [-1, 1]]:
        np.testing.assert_allclose(similarity_transform(landmarks), umeyama(landmarks), atol=1e-9)
    np.testing.assert_allclose(
        similarity_transform(LANDMARKS * 2 + 10), [[0.5, 0, -5], [0, 0.5, -5]], atol=1e-9
    )


@pytest.mark.parametrize(("name", "folder"), [("ijbc", ""), ("IJB-B", "IJBB")])
def test_against_the_direct_computation(tmp_path, monkeypatch, name, folder):
    monkeypatch.setattr(ijb_files, "_CHARACTERS_AT_ONCE", 500)
    faces, pairs = write_ijb(tmp_path / folder, name.lower().replace("-", ""))
    model = direct.Projection(112)
    grouped = {}
    for _, pixels, landmarks, score, template, media in faces:
        face = cv2.warpAffine(pixels, umeyama(landmarks), (112, 112), borderValue=0)
        feature = (model.of_pixels(face) + model.of_pixels(face[:, ::-1])) * score
        grouped.setdefault(template, {}).setdefault(media, []).append(feature)
    pooled = {
        t: direct.unit(sum(np.mean(rows, 0) for rows in media.values())) for t, media in grouped.items()
    }
    scores = np.array([pooled[a] @ pooled[b] for a, b, _ in pairs])
    same = np.array([label == 1 for *_, label in pairs])

    result = open_target(tmp_path, name).evaluate(model, Options(True, batch_size=8))
    np.testing.assert_allclose(result.roc.genuine, np.sort(scores[same]), atol=1e-6)
    np.testing.assert_allclose(result.roc.impostor, np.sort(scores[~same]), atol=1e-6)
    tars = {f"tar@{far:g}": direct.tar_at(scores, same, far) for far in (1e-6, 1e-5, 1e-4, 1e-3, 0.01, 0.1)}
    highest = np.sort(scores[~same])[::-1]
    thresholds = {
        f"threshold@{far}": pytest.approx(highest[int(float(far) * len(highest))], abs=1e-6)
        for far in (key[4:] for key in tars)
    }
    figures = {key: value for key, value in (tars | thresholds).items() if key.endswith(("@0.01", "@0.1"))}
    assert result.summary == {**dict.fromkeys(tars | thresholds), **figures, "pairs": 153, "templates": 18}


def test_memory_for_pairs_is_a_few_bytes_each(tmp_path):
    write_ijb(tmp_path)
    file = tmp_path / "meta/ijbc_template_pair_label.txt"
    file.write_text(file.read_text() * 4000)
    target = open_target(tmp_path, "ijbc")
    model = direct.Projection(8, 128)
    tracemalloc.start()
    try:
        summary = target.evaluate(model, Options(False)).summary
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert summary["pairs"] == 612_000 and peak < 16 * summary["pairs"]


def test_tables_saved_on_windows(tmp_path):
    write_ijb(tmp_path)
    expected = open_target(tmp_path, "ijbc").evaluate(direct.Projection(), Options(True)).summary
    for file in (tmp_path / "meta").iterdir():
        text = file.read_text().replace(" ", "\t").replace("\n", " \r\n\r\n")
        file.write_bytes(text.encode("utf-8-sig"))
    assert open_target(tmp_path, "ijbc").evaluate(direct.Projection(), Options(True)).summary == expected


@pytest.mark.parametrize(
    ("table", "edit", "message"),
    [
        ("template_pair_label", lambda rows: [*rows[:99], "", "5 6 1"], "line 101: a template has no image"),
        ("template_pair_label", lambda rows: [*rows, rows[0][:-1] + "2"], "line 154: the label is neither"),
        (
            "template_pair_label",
            lambda rows: [*rows[:70], rows[0][:-1]],
            "line 71: expected two template ids",
        ),
        ("template_pair_label", lambda rows: ["t1 t2 label", *rows], "line 1: expected two template ids"),
        ("template_pair_label", lambda rows: [""], "label.txt is empty"),
        ("face_tid_mid", lambda rows: rows[:5], "has 5 rows, but the file of landmarks has"),
        ("face_tid_mid", sorted, "in another order"),
        ("name_5pts_score", lambda rows: ["x" + rows[0], *rows[1:]], "line 1: the image is not in"),
        ("name_5pts_score", lambda rows: [rows[0], "2.png" + " 0" * 11], "line 2: the landmarks are all one"),
        ("name_5pts_score", lambda rows: [rows[0], "2.png" + " nan" * 11], "line 2: a number is not finite"),
    ],
)
def test_a_bad_table_is_refused_on_opening(tmp_path, monkeypatch, table, edit, message):
    monkeypatch.setattr(ijb_files, "_CHARACTERS_AT_ONCE", 500)
    write_ijb(tmp_path)
    file = tmp_path / f"meta/ijbc_{table}.txt"
    file.write_text("\n".join(edit(file.read_text().splitlines())) + "\n")
    with pytest.raises(UserError, match=message):
        open_target(tmp_path, "ijbc")


def test_missing_parts_are_named(tmp_path):
    write_ijb(tmp_path)
    with pytest.raises(UserError, match=r"meta/ijbb_\*.txt"):
        open_target(tmp_path, "ijbb")
    (tmp_path / "loose_crop/3.png").write_bytes(b"")
    with pytest.raises(UserError, match=r"3\.png: empty file"):
        open_target(tmp_path, "ijbc").evaluate(direct.Projection(), Options(True))
    (tmp_path / "meta/ijbc_face_tid_mid.txt").unlink()
    with pytest.raises(UserError, match=r"ijbc_face_tid_mid\.txt: No such file"):
        open_target(tmp_path, "ijbc")
