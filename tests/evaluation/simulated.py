"""Embeddings of simulated people, some of whom are far harder to recognise than others."""

import numpy as np

from plsc.evaluation.all_pairs import score_all_pairs
from plsc.evaluation.embedding import unit_rows


def sample(random, people, shots, noise):
    hardness = noise * random.lognormal(0, 0.3, (people, 1, 1))
    rows = random.normal(size=(people, 1, 32)) + hardness * random.normal(size=(people, shots, 32))
    return unit_rows(rows.reshape(-1, 32).astype(np.float32)), shots * np.arange(1, people + 1)


def coverage(people, shots, noise, far, samples):
    """For each figure: its true value, and the share of samples whose interval holds that.

    The true TAR is that of 3,000 people. Ranks depend on the size of the set, so theirs is the samples' mean.
    """
    random = np.random.default_rng(0)
    found = [score_all_pairs(*sample(random, people, shots, noise), (far,))[0] for _ in range(samples)]
    truth = {name: np.mean([each[name] for each in found]) for name in ("rank1", "map")}
    truth[f"tar@{far:g}"] = score_all_pairs(*sample(random, 3000, shots, noise), (far,))[0][f"tar@{far:g}"]
    return {
        name: (value, np.mean([each[f"low_{name}"] <= value <= each[f"high_{name}"] for each in found]))
        for name, value in truth.items()
    }
