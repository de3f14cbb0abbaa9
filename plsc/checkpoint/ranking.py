"""Whether a validated step becomes the run's best."""

import math
from dataclasses import dataclass, field

from plsc.checkpoint.manifest import Description
from plsc.errors import UserError

Summary = dict[str, float | None]
Summaries = dict[str, Summary]

LEAST_IDENTITIES = 3
# The starting weights are known to work. A smaller gain on a small set is often a loss on other classes.
_CLEAR_GAIN = 0.01
# The main score of a pair set, of a folder of classes or a re-identification set, and of IJB.
_MAIN_SCORES = ("accuracy", "map", "tar@0.0001", "tar@")


@dataclass(frozen=True)
class Standing:
    """The fields of a checkpoint's `Description` that rank it. A step without validation has none."""

    scores: dict[str, float] = field(default_factory=dict)
    score_floor: float | None = None
    floors: dict[str, dict[str, float]] = field(default_factory=dict)
    may_be_best: bool = True

    @property
    def is_best(self) -> bool:
        return bool(self.scores) and self.may_be_best and sum(self.scores.values()) >= (self.score_floor or 0)


def judge(summaries: Summaries, metric: str | None, best: Description | None, is_the_start: bool) -> Standing:
    """Rank a step against the `best` so far. The starting weights stay the best until clearly beaten."""
    keys = _deciding_keys(summaries, metric)
    if not keys or (not metric and len(keys) < len(summaries)):  # A part does not compare with the whole.
        return Standing()
    scores = _scores_under(keys, summaries)
    if best and best.ranked_by != (set(scores), metric):
        best = None
    if not metric and not is_the_start and has_too_few_identities(summaries):
        # Such scores decide nothing. The starting weights stay the best, and without any the latest are.
        return Standing(scores, 0.0, may_be_best=not best or best.least_sum == 0)
    error = 0.0
    if not is_the_start:
        error = math.hypot(*(summaries[name].get(f"std_{key}") or 0.0 for name, key in keys.items()))
    least_sum = best.least_sum if best else 0.0
    if best and best.progress.step == 0 and not metric and not _has_risen(summaries, best):
        least_sum += min(error, _CLEAR_GAIN)
        if sum(scores.values()) <= least_sum:
            return Standing(scores, may_be_best=False)
    floor = max(sum(scores.values()) - error, least_sum)
    if metric:
        return Standing(scores, floor)
    floors: dict[str, dict[str, float]] = {name: {} for name in summaries}
    is_worse = False
    for name, summary in summaries.items():
        for key in rates_in(summary):
            value = summary[key] or 0.0
            least = best.floors.get(name, {}).get(key, 0.0) if best else 0.0
            is_worse |= value < least
            floors[name][key] = max(least, value - (summary[f"std_{key}"] or 0.0))
    return Standing(scores, floor, floors, not is_worse)


def _has_risen(summaries: Summaries, start: Description) -> bool:
    """Whether any score is above the start's by more than its standard error. A floor lies one below."""
    for name, summary in summaries.items():
        for key in rates_in(summary):
            value = summary[key] or 0.0
            error = summary[f"std_{key}"] or math.inf
            if value - 2 * error > start.floors.get(name, {}).get(key, 1.0):
                return True
    return False


def deciding_scores(summaries: Summaries, metric: str | None) -> dict[str, float]:
    return _scores_under(_deciding_keys(summaries, metric), summaries)


def _deciding_keys(summaries: Summaries, metric: str | None) -> dict[str, str]:
    """The name of the deciding score, for each set that has one."""
    keys = {name: deciding_score(summary, metric) for name, summary in summaries.items()}
    return {name: key for name, key in keys.items() if key}


def _scores_under(keys: dict[str, str], summaries: Summaries) -> dict[str, float]:
    return {name: summaries[name][key] or 0.0 for name, key in keys.items()}


def deciding_score(summary: Summary, metric: str | None = None) -> str | None:
    if metric:
        return metric if metric in scores_in(summary) else None
    is_identification = "probes" in summary and "cameras" not in summary
    starts = ("rank",) if is_identification else _MAIN_SCORES
    return next((key for start in starts for key in scores_in(summary) if key.startswith(start)), None)


def scores_in(summary: Summary) -> list[str]:
    """The measured scores of which more is better. The TAR of listed pairs has no standard error."""
    measured = [key for key, value in summary.items() if value is not None and "threshold" not in key]
    return [key for key in measured if f"std_{key}" in summary or key.startswith("tar@")]


def rates_in(summary: Summary) -> list[str]:
    """Those scores that have a standard error, so that a fall can be told from noise."""
    return [key for key in scores_in(summary) if f"std_{key}" in summary]


def has_too_few_identities(summaries: Summaries) -> bool:
    return all((summary.get("identities") or math.inf) < LEAST_IDENTITIES for summary in summaries.values())


def require_metric(metric: str, summaries: Summaries) -> None:
    known = dict.fromkeys(key for summary in summaries.values() for key in scores_in(summary))
    if metric not in known:
        offer = "nothing is validated"
        if known:
            offer = f"they are {', '.join(known)}. `fars` and `top_k` add others"
        raise UserError(f"best_metric {metric} is not among the scores: {offer}")
