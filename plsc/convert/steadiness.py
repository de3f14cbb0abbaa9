"""A model in training mode gives embeddings that depend on the batch, or on chance."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from plsc.errors import UserError
from plsc.evaluation.embedding import unit_rows
from plsc.preprocessing import Preprocessing

# The most that two unit embeddings may differ by. It allows for half precision and a GPU's choice of kernel.
_DISTANCE = 0.02


def refuse_unsteady(embed: Callable[[np.ndarray], np.ndarray], takes: Preprocessing, source: Path) -> None:
    images = takes.examples(3)
    # Noise has the same statistics in every image, so the other images are made darker and flatter.
    if not takes.array:
        images[1:] = images[1:] / 4 - 0.7
    alone, again, in_company = (
        unit_rows(embed(each).astype(np.float32))[0] for each in (images[:1], images[:1], images)
    )
    for other, problem in (
        (again, "differs from one call to the next"),
        (in_company, "depends on the other images in its batch"),
    ):
        if np.linalg.norm(alone - other) > _DISTANCE:
            raise UserError(
                f"{source}: an image's embedding {problem}, as it does in training mode. Export the model in "
                "evaluation mode"
            )
