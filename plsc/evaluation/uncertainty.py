"""How much a figure would vary with other people: a bootstrap over identities, and 95% intervals from it."""

import math

import numpy as np

# More identities than this are dealt into as many groups, and the groups are drawn.
GROUPS = 2000
_DRAWS = 400
_Z = 1.96
# A sample often lacks the rare identity that fails throughout. Its variance is added with this weight.
_UNSEEN = 0.25

Figures = dict[str, float | None]


def weights(groups: int) -> np.ndarray:
    """[draws, groups]: how often each is drawn, with replacement."""
    return np.random.default_rng(0).multinomial(groups, np.full(groups, 1 / groups), _DRAWS).astype(float)


def rate_figures(name: str, rate: float, spread: float, identities: int) -> Figures:
    """A rate with its interval. `spread` is its standard deviation over the bootstrap's draws.

    The spread is too small near 0 and 1, and with few identities, where it can even be 0. So it only sets the
    effective sample size, for Wilson's interval with Student's t. `std_NAME` is half the distance from the
    rate to the farther end of the interval.
    """
    freedom = max(identities - 1, 1)
    t = _Z + (_Z**3 + _Z) / (4 * freedom) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * freedom**2)
    shrunk = (rate * identities + _UNSEEN) / (identities + 2 * _UNSEEN)
    size = shrunk * (1 - shrunk) / (spread**2 * identities / freedom + _UNSEEN / identities**2)
    reach = t * math.sqrt(rate * (1 - rate) * size + t**2 / 4)
    middle = rate * size + t**2 / 2
    low = max((middle - reach) / (size + t**2), 0.0)
    high = min((middle + reach) / (size + t**2), 1.0)
    # Rounding must not put the rate outside its own interval.
    low = min(low, rate)
    high = max(high, rate)
    return {
        name: rate,
        f"std_{name}": max(rate - low, high - rate) / 2,
        f"low_{name}": low,
        f"high_{name}": high,
    }


def mean_figures(name: str, values: np.ndarray, identities: np.ndarray) -> Figures:
    """The mean of scores from 0 to 1, with its interval. The scores of one identity are not independent."""
    distinct, groups = np.unique(identities, return_inverse=True)
    sums = np.bincount(groups, values)
    counts = np.bincount(groups)
    mean = float(values.mean())
    return rate_figures(name, mean, float(np.linalg.norm(sums - mean * counts)) / len(values), len(distinct))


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
