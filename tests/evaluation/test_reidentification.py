import numpy as np
import pytest
from PIL import Image

import plsc
from plsc.data import open_dataset
from plsc.evaluation import searching
from tests.people import picture, pixel_model

RANKS = (1, 3, 10)


def write_market(root):
    """Rows of a path, a person and a camera. Some queries have no match, or only in their own camera."""
    random = np.random.default_rng(0)
    sets = {}
    people = {"query": [*range(1, 25)] * 2, "bounding_box_test": [*random.integers(1, 24, 70), *[0, -1] * 9]}
    for folder, persons in people.items():
        (root / folder).mkdir(parents=True)
        for number, person in enumerate(persons):
            camera = random.integers(1, 4)
            path = root / folder / f"{person:04d}_c{camera}s1_{number:06d}_00.png".replace("-001", "-1")
            looks = person if person > 0 else number % 24  # Junk and distractors look like somebody.
            Image.fromarray(picture(looks, number + 1000 * len(sets), noise=60)).save(path)
            sets.setdefault(folder, []).append((path, person, camera))
    return sets.values()


def directly(model, queries, gallery, has_cameras=True):
    asked, known = (model.embed([row[0] for row in rows]).astype(float) for rows in (queries, gallery))
    people, cameras = np.array([row[1:] for row in gallery]).T
    firsts = []
    precisions = []
    for (_, person, camera), scores in zip(queries, asked @ known.T, strict=True):
        order = np.argsort(-scores)
        is_junk = (people == -1) | ((people == person) & (cameras == camera) & has_cameras)
        places = 1 + np.flatnonzero(people[order][~is_junk[order]] == person)
        if len(places):
            firsts.append(places[0])
            precisions.append(np.mean(np.arange(1, len(places) + 1) / places))
    ranks = {f"rank{k}": np.mean(np.array(firsts) <= k) for k in RANKS if has_cameras}
    return {**ranks, "map": np.mean(precisions), "probes": len(firsts)}


def write_lists(root, sets, header, line):
    for name, rows in zip(("probe", "gallery"), sets, strict=True):
        (root / f"{name}.csv").write_text(header + "".join(line.format(*row) + "\n" for row in rows))


@pytest.mark.parametrize("at_once", [2048, 7])
@pytest.mark.parametrize("layout", ["names", "header", "no header", "no cameras"])
def test_scores_equal_a_direct_computation(layout, at_once, tmp_path, monkeypatch):
    monkeypatch.setattr(searching, "_IMAGES_AT_ONCE", at_once)
    monkeypatch.setattr(searching, "_QUERIES_AT_ONCE", at_once)
    model = plsc.load(pixel_model(tmp_path))
    (queries, gallery) = write_market(tmp_path / "market")
    if layout == "header":
        write_lists(tmp_path, (queries, gallery), "camera,path,pid\n", "{2},{0},{1}")
    elif layout == "no header":
        write_lists(tmp_path, (queries, gallery), "", "{0} {1} c{2}")
    elif layout == "no cameras":
        write_lists(tmp_path, (queries, [row for row in gallery if row[1] >= 0]), "", "{0},{1}")
    declared = {"camera_column": "none"} if layout == "no cameras" else {}
    found = plsc.evaluate(
        model, tmp_path / "market" if layout == "names" else tmp_path, top_k=RANKS, **declared
    )
    expected = directly(model, queries, gallery, layout != "no cameras")
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-12)
    assert 0.1 < found["map"] < 0.9 and found["probes"] < len(queries)


def test_cameras_on_one_side_only_are_refused(tmp_path):
    model = plsc.load(pixel_model(tmp_path))
    sets = write_market(tmp_path / "market")
    write_lists(tmp_path, sets, "", "{0} {1} c{2}")
    rows = [(path.rename(tmp_path / f"{at}.png"), who) for at, (path, who, _) in enumerate(next(iter(sets)))]
    (tmp_path / "probe.csv").write_text("".join(f"{path},{person}\n" for path, person in rows))
    with pytest.raises(plsc.UserError, match=r"has cameras, and that of .* has none"):
        plsc.evaluate(model, tmp_path)


def test_training_reads_only_the_training_folder(tmp_path):
    write_market(tmp_path)
    (tmp_path / "query").rename(tmp_path / "bounding_box_train")
    dataset = open_dataset(tmp_path)
    assert (len(dataset), dataset.num_classes, dataset.class_names[0]) == (48, 24, "0001")
