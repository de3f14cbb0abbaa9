"""The search against all float64 products."""

import numpy as np
import pytest

from plsc.evaluation import searching
from plsc.evaluation.embedding import unit_rows


@pytest.mark.parametrize("top_k", [1, 4, 1000])
@pytest.mark.parametrize(
    "sizes", [[1], [1] * 300, [700, *[3] * 100, 200, 1]], ids=["one", "single", "uneven"]
)
def test_ties_go_to_the_earlier_image_whatever_else_is_searched(sizes, top_k, monkeypatch):
    monkeypatch.setattr(searching, "_IMAGES_AT_ONCE", 32)
    random = np.random.default_rng(0)
    ends = np.cumsum(sizes)
    gallery = unit_rows(random.standard_normal((ends[-1], 24), np.float32))
    gallery[random.random(len(gallery)) < 0.3] = gallery[0]
    queries = unit_rows(random.standard_normal((20, 24), np.float32))
    queries[:10] = unit_rows(gallery[0] + 0.1 * queries[:10])
    queries[10] = gallery[-1]
    queries[11] = 0

    together = list(searching.nearest_identities(queries, gallery, ends, top_k))
    for query, found in zip(queries, together, strict=True):
        cosines = (gallery.astype(float) * query).sum(axis=1)
        nearest = {}
        for image in np.argsort(-cosines, kind="stable").tolist():
            identity = int(ends.searchsorted(image, "right"))
            nearest.setdefault(identity, (identity, image, min(cosines[image], 1)))
        assert found == list(nearest.values())[:top_k]
        assert [found] == list(searching.nearest_identities(query[None], gallery, ends, top_k))
