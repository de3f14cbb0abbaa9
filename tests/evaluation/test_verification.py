import numpy as np
import pytest
from PIL import Image

from plsc.errors import UserError
from plsc.evaluation import Options, open_target
from plsc.evaluation.plots import save_plots
from plsc.evaluation.roc import Roc
from plsc.evaluation.verification import THRESHOLDS, cross_validate
from tests.evaluation import direct


@pytest.mark.parametrize("count", [10, 23, 157])
@pytest.mark.parametrize("on_thresholds", [False, True])
def test_ten_folds_match_the_protocol(count, on_thresholds):
    random = np.random.default_rng(count)
    same = random.random(count) < 0.5
    distances = random.uniform(0, 3, count) + 0.7 * ~same
    if on_thresholds:
        distances = THRESHOLDS[(distances * 5).astype(int) * 20]
    np.testing.assert_array_equal(cross_validate(distances, same)[0], direct.fold_accuracies(distances, same))


def test_threshold_is_the_lowest_of_the_best_and_strictly_above_a_same_pair():
    accuracies, thresholds = cross_validate(np.array([0.5, 3.0] * 10), np.array([True, False] * 10))
    assert accuracies.tolist() == [1.0] * 10
    np.testing.assert_allclose(thresholds, 0.51)


def test_fewer_pairs_than_folds():
    assert cross_validate(np.array([1.0, 1.0, 3.0]), np.array([True, True, False]))[0].tolist() == [1, 1, 1]


@pytest.mark.parametrize("levels", [1, 4, 30, 10**6])
def test_tar_is_read_at_the_nearest_point_even_with_ties(levels):
    random = np.random.default_rng(levels)
    same = np.arange(300) % 3 == 0
    scores = np.floor((0.7 * random.random(300) + 0.3 * same) * levels)
    roc = Roc(scores, same)
    for far in (1e-6, 0.0025, 0.004, 0.005, 0.01, 0.1, 0.29, 0.5, 0.999):
        assert roc.nearest_point(far)[1] == direct.tar_at(scores, same, far), far


@pytest.mark.parametrize("mirror", [False, True])
def test_a_pair_list_against_the_direct_computation(tmp_path, mirror):
    pairs, same = direct.write_pair_list(tmp_path, "toy", direct.noisy_views(53, 2, 8))
    model = direct.Projection()
    views = [np.s_[:], np.s_[:, ::-1]] if mirror else [np.s_[:]]
    raw = np.array([[[model.of_pixels(image[view]) for image in pair] for pair in pairs] for view in views])
    first, second = direct.unit(raw.sum(axis=0)).transpose(1, 0, 2)
    accuracies = direct.fold_accuracies(np.square(first - second).sum(axis=1), same)

    options = Options(mirror, batch_size=7, fars=(0.02, 0.3))
    summary = open_target(tmp_path, "toy").evaluate(model, options).summary
    assert 0.55 < summary["accuracy"] < 0.95
    assert (summary["accuracy"], summary["std"], summary["pairs"]) == (
        accuracies.mean(),
        accuracies.std(),
        106,
    )
    assert summary["xnorm"] == pytest.approx(np.linalg.norm(raw, axis=-1).mean(), rel=1e-6)
    for far in options.fars:
        assert summary[f"tar@{far}"] == direct.tar_at((first * second).sum(axis=1), same, far)


def test_a_pairs_file_with_five_folds_is_scored_by_its_own_folds(tmp_path):
    pixels = direct.noisy_views(50, 2, 8)
    model = direct.Projection()
    for person, view in np.ndindex(50, 2):
        direct.save_image(tmp_path / f"P{person}x" / f"P{person}x_{view + 1:04d}.png", pixels[person, view])
    rows = [
        (a, (a + step) % 50) for fold in range(5) for step in (0, 1) for a in range(fold * 10, fold * 10 + 10)
    ]
    lines = [f"P{a}x\t1\t2" if a == b else f"P{a}x\t1\tP{b}x\t2" for a, b in rows]
    (tmp_path / "pairs.txt").write_text("\n".join(["5\t10", *lines]))
    embeddings = direct.unit(np.array([[model.of_pixels(view) for view in views] for views in pixels]))
    distances = np.array([np.square(embeddings[a, 0] - embeddings[b, 1]).sum() for a, b in rows])
    expected = direct.fold_accuracies(distances, np.array([a == b for a, b in rows]), folds=5)
    summary = open_target(tmp_path, "lfw").evaluate(model, Options(False)).summary
    assert (summary["accuracy"], summary["std"]) == (expected.mean(), expected.std())


def test_only_same_pairs(real_data, tmp_path):
    target = open_target(real_data("insightface_bin"), "small_lfw")
    result = target.evaluate(direct.Projection(), Options(True))
    assert result.summary["pairs"] == 10 and result.summary["accuracy"] >= 0.9
    assert result.summary["tar@0.01"] is None and "tar@0.01 n/a" in result.describe()
    save_plots(result.roc, "small", tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["small_scores.png"]


def test_zero_embeddings_score_chance_and_non_finite_ones_are_refused(tmp_path):
    direct.write_pair_list(tmp_path, "toy", direct.noisy_views(10, 2, 8))
    target = open_target(tmp_path, "toy")
    model = direct.Projection()
    model.matrix[:] = 0
    result = target.evaluate(model, Options(True))
    assert (result.summary["accuracy"], result.summary["tar@0.1"]) == (0.5, 0)
    save_plots(result.roc, "a/$b_$", tmp_path)
    assert Image.open(tmp_path / "a_$b_$_roc.png").size == Image.open(tmp_path / "a_$b_$_scores.png").size
    model.matrix[0, 0] = np.nan
    with pytest.raises(UserError, match=r"embedding of .*p0/0.png is not finite"):
        target.evaluate(model, Options(True))
