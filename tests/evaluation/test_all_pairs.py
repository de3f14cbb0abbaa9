"""All pairs of a folder, open-set identification and search, against the plainest float64."""

import math

import numpy as np
import pytest

from plsc.errors import UserError
from plsc.evaluation import Options, open_target, pair_sweep, searching, thresholds
from plsc.evaluation.all_pairs import score_all_pairs
from plsc.evaluation.roc import Roc
from tests.evaluation import direct
from tests.evaluation.sets import write_identification

FARS = (1e-7, 1e-3, 0.01, 0.29)


def people(classes, noise, seed=0, dim=24, ties=False, most=6):
    random = np.random.default_rng(seed)
    sizes = random.integers(1, most + 1, classes)
    labels = np.repeat(np.arange(classes), sizes)
    rows = random.normal(size=(classes, dim))[labels] + noise * random.normal(size=(len(labels), dim))
    if (
        ties
    ):  # The same picture in one class, and in two. Others differ by less than float32 products can tell.
        copies, sources = random.integers(len(rows), size=(2, len(rows) // 3))
        rows[copies] = rows[sources] + 1e-7 * random.integers(2, size=(len(copies), 1)) * random.normal(
            size=(len(copies), dim)
        )
    return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype("float32"), labels, np.cumsum(sizes)


def cosines(left, right):
    return np.stack([(right.astype(float) * row).sum(1) for row in left.astype(float)])


def plainly(embeddings, labels, fars):
    scores = cosines(embeddings, embeddings)
    same = labels[:, None] == labels
    upper = np.triu(np.ones_like(same), 1)
    genuine = scores[upper & same]
    impostor = np.sort(scores[upper & ~same])[::-1]
    figures = {"pairs": upper.sum()}
    for far in (far for far in fars if far * len(impostor) >= 1):
        threshold = impostor[math.floor(round(far * len(impostor), 6))]
        figures |= {f"tar@{far:g}": np.mean(genuine > threshold), f"threshold@{far:g}": threshold}
    firsts = []
    precisions = []
    for image in range(len(labels)):
        row = np.delete(scores[image], image)
        twins = np.delete(same[image], image)
        if twins.any():
            firsts.append(row[twins].max() > row[~twins].max())
            precisions.append(np.mean([twins[row >= score].mean() for score in row[twins]]))
    return figures | {"rank1": np.mean(firsts), "map": np.mean(precisions)}, impostor


@pytest.mark.parametrize("samples", [False, True])
@pytest.mark.parametrize(
    "kind", [{"noise": 0.8}, {"noise": 9, "ties": True}, {"noise": 1, "ties": True, "most": 40}]
)
def test_every_figure_equals_float64(kind, samples, monkeypatch):
    if samples:
        monkeypatch.setattr(thresholds, "ALL_KEPT_BELOW", 1000)
        monkeypatch.setattr(pair_sweep, "SCORES_AT_ONCE", 30_000)
        monkeypatch.setattr(pair_sweep, "_DEVIATIONS", 0.01)  # so that the first sample does mislead
    embeddings, labels, ends = people(30 if "most" in kind else 200, **kind)
    expected, impostor = plainly(embeddings, labels, FARS)
    found, _ = score_all_pairs(embeddings, ends, FARS)
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=0, abs=1e-11)
    assert found["tar@1e-07"] is found["threshold@1e-07"] is None
    for far in (far for far in FARS if far * len(impostor) >= 1):
        assert np.mean(impostor > found[f"threshold@{far:g}"]) <= far


def test_a_model_that_gives_one_embedding_scores_nothing():
    found, _ = score_all_pairs(np.full((12, 4), 0.5, "float32"), np.arange(3, 13, 3), (0.1,))
    assert (found["tar@0.1"], found["rank1"], found["map"]) == (0, 0, pytest.approx(2 / 11))


def test_the_uncertainty_is_the_spread_over_other_people():
    runs = [score_all_pairs(*people(80, 1.0, seed)[::2], (0.01,))[0] for seed in range(40)]
    for key in ("tar@0.01", "threshold@0.01", "rank1", "map"):
        ratio = np.mean([each[f"std_{key}"] for each in runs]) / np.std([each[key] for each in runs])
        assert 0.7 < ratio < 1.6, key


def test_a_folder_is_found_by_name_or_by_path(tmp_path):
    gallery, _ = write_identification(tmp_path)
    model = direct.Projection()
    rows = np.array([direct.unit(model.of_pixels(view)) for views in gallery.values() for view in views])
    expected, _ = plainly(rows, np.repeat(np.arange(20), list(map(len, gallery.values()))), (0.1,))
    for where in (
        (tmp_path, "gallery"),
        (None, str(tmp_path / "gallery")),
        (tmp_path / "gallery", "gallery"),
    ):
        found = open_target(*where).evaluate(model, Options(False)).summary
        assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-6)
    with pytest.raises(UserError, match="no labels"):
        open_target(tmp_path / "gallery", "person2")


def test_a_pair_lists_threshold_keeps_its_far():
    scores = np.array([0.9, 0.8, 0.5, 0.7, 0.7, 0.3, 0.2, 0.1])
    figures, notes = Roc(scores, np.arange(8) < 3).figures((), (0.1, 0.2, 0.4))
    assert [figures[f"threshold@{far}"] for far in (0.1, 0.2, 0.4)] == pytest.approx([None, 0.7, 0.3])
    assert "too few to measure a FAR of 0.1" in notes[0]


def test_open_set_identification(tmp_path):
    gallery, probes = write_identification(tmp_path / "who")
    for name in [f"person{number}" for number in (1, 3, 5, 7, 9)]:
        (tmp_path / "who/gallery" / name).rename(tmp_path / name)
        del gallery[name]
    model = direct.Projection()
    alarms = []
    hits = []
    for answer, probe in probes:
        query = direct.unit(model.of_pixels(probe))
        best, who = max(
            (direct.unit(model.of_pixels(v)) @ query, who) for who in gallery for v in gallery[who]
        )
        if answer in gallery:
            hits.append(best if who == answer else -1)
        else:
            alarms.append(best)
    found = open_target(tmp_path, "who").evaluate(model, Options(False, fars=(0.1, 0.5))).summary
    assert (found["probes"], found["strangers"], found["identities"]) == (10, 10, 15)
    for far, threshold in ((0.1, sorted(alarms)[-2]), (0.5, sorted(alarms)[-6])):
        assert found[f"search_threshold@{far}"] == pytest.approx(threshold, abs=1e-6)
        assert found[f"identification_rate@{far}"] == np.mean(np.array(hits) > threshold)
        assert found[f"std_search_threshold@{far}"] > 0


@pytest.mark.parametrize("most", [1, 9])
@pytest.mark.parametrize("top_k", [1, 4, 500])
def test_search_equals_sorting(most, top_k, monkeypatch):
    monkeypatch.setattr(searching, "_IMAGES_AT_ONCE", 7)
    monkeypatch.setattr(searching, "_QUERIES_AT_ONCE", 16)
    (gallery, labels, ends) = people(90, 1, most=most)
    queries = people(15, 1, seed=1)[0]
    for row, matches in zip(
        cosines(queries, gallery), searching.nearest_identities(queries, gallery, ends, top_k), strict=True
    ):
        firsts = {}
        for image in np.argsort(-row):
            firsts.setdefault(labels[image], (labels[image], image, pytest.approx(row[image], abs=1e-12)))
        assert matches == list(firsts.values())[:top_k]
