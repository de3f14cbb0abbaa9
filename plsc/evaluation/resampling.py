"""How much a figure would vary with other people: a bootstrap over identities."""

import numpy as np

# More identities than this are dealt into as many groups, and the groups are drawn.
GROUPS = 2000
_DRAWS = 400


def weights(groups: int) -> np.ndarray:
    """[draws, groups]: how often each is drawn, with replacement."""
    return np.random.default_rng(0).multinomial(groups, np.full(groups, 1 / groups), _DRAWS).astype(float)


def std_of_mean(values: np.ndarray, identities: np.ndarray) -> float:
    _, groups = np.unique(identities % GROUPS, return_inverse=True)
    drawn = weights(groups.max() + 1)
    return float((drawn @ np.bincount(groups, values) / (drawn @ np.bincount(groups))).std())


def at_far(
    drawn: np.ndarray, edges: np.ndarray, genuine: np.ndarray, impostor: np.ndarray, far: float
) -> tuple[np.ndarray, np.ndarray]:
    """TAR and threshold in each draw, from each group's counts of pairs above `edges`.

    A pair of two identities counts as the product of their weights. That is taken to first order, which needs
    no count for each pair of groups.
    """
    accepted = drawn @ genuine
    false = np.minimum.accumulate(np.maximum((2 * drawn - 1) @ impostor, 0.5), axis=1)
    logs = np.log(false[:, ::-1] / false[:, :1])
    thresholds = np.array([np.interp(max(np.log(far), row[0] + np.log(2)), row, edges[::-1]) for row in logs])
    tars = [
        np.interp(each, edges, row) / row[0] for each, row in zip(thresholds, accepted, strict=True) if row[0]
    ]
    return np.array(tars), thresholds
