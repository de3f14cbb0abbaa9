"""A gallery opens with its model in any format, and with no other."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import plsc
from plsc.backbones import Architecture
from plsc.models.identity import ModelIdentity, sketch_of
from tests.export.checkpoints import write_checkpoint
from tests.people import command, picture, pixel_model

pytestmark = pytest.mark.usefixtures("in_tmp_path")


class DifferentInTheDark:
    def __init__(self, embedder):
        self.embedder = embedder
        self.image_size = embedder.image_size
        self.embedding_size = embedder.embedding_size

    def __call__(self, images):
        is_dark = images.max(axis=(1, 2, 3)) < -0.4
        return self.embedder(images) * np.where(is_dark, -1, 1)[:, None]


def test_a_model_with_the_same_signature_is_told_apart():
    model = plsc.load(pixel_model("."), mirror=False)
    other = replace(model, embedder=DifferentInTheDark(model.embedder))
    np.testing.assert_array_equal(model.signature, other.signature)
    gallery = plsc.Gallery(model)
    gallery.add("ann", [picture(0)])
    gallery.save("gallery.npz")
    with pytest.raises(plsc.UserError, match="another model"):
        plsc.Gallery.load("gallery.npz", other)


def test_an_export_records_its_checkpoints_weights(fresh_program):
    write_checkpoint(Path("run"), Architecture("SmallNet", 8, 16))
    command("export --checkpoint_dir run --output_dir exported")
    original = plsc.load("run")
    exported = plsc.load("exported")
    assert exported.identity.weights == original.identity.weights is not None
    assert exported.is_same(original.identity)


@pytest.mark.parametrize(
    ("weights", "noise", "takes_arrays", "expected"),
    [
        ("a", 1e-3, True, True),
        ("b", 0, True, False),
        ("b", 1e-6, False, True),
        ("b", 1e-3, False, False),
        (None, 1e-3, False, True),
        (None, 0.1, True, False),
    ],
)
def test_other_weights_are_another_model_unless_only_rounding_differs(weights, noise, takes_arrays, expected):
    rows = np.eye(4, 8)
    recorded = ModelIdentity(rows, sketch_of(rows), "a")
    other = ModelIdentity(rows, sketch_of(rows + noise * rows[::-1]), weights)
    assert recorded.is_same(other, takes_arrays) == expected


def test_the_same_weights_on_data_of_another_range_are_the_same_model():
    pretrained = ModelIdentity(np.eye(4), np.eye(4), "a", "0.0 to 9.0")
    step_0 = ModelIdentity(-np.eye(4), -np.eye(4), "a", "5.0 to 20.0")
    assert step_0.is_same(pretrained, takes_arrays=True)
    assert not replace(step_0, weights="b").is_same(pretrained, takes_arrays=True)
