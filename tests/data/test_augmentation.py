import numpy as np
import pytest

from plsc.data import Augmentation, hashing
from plsc.errors import UserError
from tests.data.samples import noise


def augmented(image, count=200, **settings):
    pixels = np.repeat(image[None], count, axis=0)
    Augmentation(**{"random_mirror": False, **settings}).apply(pixels, hashing.stream(0), np.arange(count))
    return pixels


def source_maps(**settings):
    """For each draw, the matrix and the centre's shift that take a result's pixel to its source."""
    rows, columns = np.mgrid[:64, :64]
    ramps = np.dstack([4 * columns, 4 * rows, rows]).astype(np.uint8)
    inner = augmented(ramps, **settings)[:, 16:48, 16:48, :2].reshape(200, -1, 2) / 4 - 31.5
    places = np.dstack([columns - 31.5, rows - 31.5, np.ones((64, 64))])[16:48, 16:48].reshape(-1, 3)
    fits = np.linalg.pinv(places) @ inner
    return fits[:, :2].transpose(0, 2, 1), fits[:, 2]


def assert_spans(values, low, high):
    slack = (high - low) * 0.04
    np.testing.assert_allclose([values.min(), values.max()], [low, high], atol=slack)


def test_nothing_changes_when_all_is_off():
    assert (augmented(noise(0)) == noise(0)).all()


def test_half_are_mirrored():
    pixels = augmented(noise(0), 1000, random_mirror=True)
    mirrored = (pixels == noise(0)[:, ::-1]).all(axis=(1, 2, 3))
    assert 450 < mirrored.sum() < 550 and (pixels[~mirrored] == noise(0)).all()


def test_each_jitter_covers_its_stated_range():
    matrices, shifts = source_maps(rotation_jitter=20)
    assert_spans(np.degrees(np.arctan2(matrices[:, 1, 0], matrices[:, 0, 0])), -20, 20)
    np.testing.assert_allclose(np.linalg.det(matrices), 1, atol=0.01)
    assert np.abs(shifts).max() < 0.1
    assert_spans(1 / np.diagonal(source_maps(scale_jitter=0.2)[0], axis1=1, axis2=2), 0.8, 1.2)
    assert_spans(np.degrees(np.arctan(source_maps(shear_jitter=15)[0][:, 0, 1])), -15, 15)
    assert_spans(source_maps(shift_jitter=0.1)[1], -6.4, 6.4)


def test_crop_stays_inside_the_image():
    matrices, shifts = source_maps(random_crop=0.4)
    kept = np.diagonal(matrices, axis1=1, axis2=2)
    assert_spans(kept, 0.6, 1)
    assert (np.abs(shifts) + 32 * kept).max() < 32.1 and np.abs(shifts).max() > 8


def test_uncovered_pixels_take_the_fill():
    black = np.zeros((16, 16, 3), np.uint8)
    assert augmented(black, shift_jitter=0.3).max() == 0
    assert (augmented(black, shift_jitter=0.3, jitter_fill=255).max(axis=(0, 1, 2)) == 255).all()
    assert augmented(255 - black, rotation_jitter=30, jitter_fill=255).min() == 255


def test_color_jitter_matches_its_definition():
    image = noise(0) // 4 + 80
    brightness, contrast, saturation = 1 + 0.3 * hashing.uniform(hashing.stream(0), np.arange(200), 17).T[14:]
    grey = (image @ [0.299, 0.587, 0.114])[..., None]
    for row, result in enumerate(augmented(image, color_jitter=0.3)):
        saturated = grey + saturation[row] * (image - grey)
        expected = brightness[row] * (grey.mean() + contrast[row] * (saturated - grey.mean()))
        np.testing.assert_allclose(result, expected, atol=1)


def test_low_resolution_blurs_its_share():
    image = noise(0, 32)
    pixels = augmented(image, 500, low_resolution=0.3)
    changed = (pixels != image).any(axis=(1, 2, 3))
    assert 120 < changed.sum() < 180
    assert (pixels[changed].std(axis=(1, 2, 3)) < 0.8 * image.std()).all()


@pytest.mark.parametrize("setting", [{"random_crop": 1}, {"jitter_fill": -1}, {"color_jitter": float("nan")}])
def test_out_of_range(setting):
    with pytest.raises(UserError, match=f"{next(iter(setting))} must be (a whole number, )?from 0"):
        Augmentation(**setting)


def test_elastic_jitter_moves_pixels_smoothly_and_by_its_share():
    rows, columns = np.mgrid[:33, :65]
    ramps = np.dstack([3 * columns, 3 * rows, rows]).astype(np.uint8)
    moves = (augmented(ramps, elastic_jitter=0.1).astype(float) - ramps)[:, 4:-4, 4:-4, :2] / 3
    assert_spans(moves, -3.3, 3.3)
    assert np.abs(np.diff(moves, axis=2)).max() < 1.3 and moves.std(axis=(1, 2)).min() > 0.5


def test_stroke_jitter_thickens_and_thins():
    bar = np.zeros((16, 16, 3), np.uint8)
    bar[:, 6:10] = 255
    assert_spans(augmented(bar, stroke_jitter=0.5)[:, 8, :, 0].sum(axis=1) / 255, 3, 5)
