"""Plain words for a run that is going wrong, and for one that has finished."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from plsc.checkpoint import folder, ranking
from plsc.settings import Settings
from plsc.training.reporting.metrics import Record
from plsc.training.schedule import Schedule

# The keys of `LargeScaleClassifier.health` in a record.
HEALTH = ("train_accuracy", "center_angle", "embedding_norm", "pair_similarity")

_SETTLING_STEPS = (100, 5000)
_COLLAPSED_SIMILARITY = 0.9
_COLLAPSED_NORM = 1e-3
_LEAST_FALL = 0.05
_LEARNT = 0.8  # With this accuracy, the loss has no need to fall.


class HealthWatch:
    """Reads a run's records, and gives each warning once."""

    def __init__(self, schedule: Schedule, first_step: int) -> None:
        least, most = _SETTLING_STEPS
        settling = max(schedule.last_step // 5, least)
        self._judged_from = schedule.warmup_end + min(settling, most)
        self._watches_loss = first_step == 0
        self._watches_collapse = True
        self._losses: list[float] = []

    def warnings(self, record: Record) -> Iterator[str]:
        if record["loss"] is None:
            return
        if self._watches_loss:
            self._losses.append(record["loss"])
        if record["step"] < self._judged_from or record.get("train_accuracy", 1) >= _LEARNT:
            return
        similarity = record["pair_similarity"]
        norm = record["embedding_norm"]
        if self._watches_collapse and (similarity > _COLLAPSED_SIMILARITY or norm < _COLLAPSED_NORM):
            self._watches_collapse = False
            yield (
                f"step {record['step']}: the embeddings have collapsed: different images get nearly the same "
                f"one (similarity {similarity:.2f}, norm {norm:.2g}). Try a lower lr, a longer warmup_num "
                "or a smaller margin"
            )
        if self._watches_loss and len(self._losses) > 1:
            first = self._losses[0]
            recent = len(self._losses) // 4 + 1
            last = fmean(self._losses[-recent:])
            if last > (1 - _LEAST_FALL) * first:
                yield (
                    f"step {record['step']}: the loss is not falling: it was {first:.4g} at the start, and "
                    f"is {last:.4g}. Check the labels with `plsc dataset inspect --contact_sheet`, or try "
                    "another lr"
                )
            self._watches_loss = False


def closing_lines(settings: Settings, last: Path, validations: list[Record]) -> Iterator[str]:
    """How a finished run compares with its start, which checkpoint to take, and what to do next."""
    path, chosen = folder.best(settings.output_folder) or (last, None)
    if chosen and validations:
        first = validations[0]
        final = validations[-1]
        for name, score in chosen.scores.items():
            key = ranking.deciding_score(final["validation"].get(name, {}), settings.best_metric)
            if first["step"] == 0 and first["validation"].get(name, {}).get(key) is not None:
                before = first["validation"][name][key]
                after = final["validation"][name][key]
                yield (
                    f"{name} {key}: {before:.4f} before training, {after:.4f} after, "
                    f"{score:.4f} at the best checkpoint"
                )
        if advice := _advice(settings, validations, chosen.progress.step):
            yield advice
    if chosen:
        link = settings.output_folder / "best"
        also = f", also as {link}" if link.exists() else ""
        yield f"the best checkpoint is {path}{also}"
    yield f"next: plsc export --checkpoint_dir {shlex.quote(str(path))} --output_dir model"


def _advice(settings: Settings, validations: list[Record], best_step: int) -> str | None:
    final = validations[-1]
    is_original = best_step == 0
    if ranking.has_too_few_identities(final["validation"]) and not settings.best_metric:
        stays = "has the original weights" if is_original else "is the last one"
        return (
            f"too few identities were scored to compare checkpoints, so the best {stays}: "
            "hold out more classes"
        )
    has_learnt = final.get("train_accuracy", 1) >= _LEARNT
    is_rising = len(validations) > 2 and _gain(validations[len(validations) // 2], final) > 0
    if not is_original:
        is_cut_short = best_step == final["step"] and is_rising and not has_learnt
        if is_cut_short:
            return "the scores were still rising: a longer train_num should raise them further"
        return None
    has_fallen = _gain(validations[0], final) < 0
    if has_fallen and (has_learnt or not is_rising):
        return (
            "training damaged the model, so the best checkpoint has the original weights: "
            "lower lr, or freeze layers"
        )
    if not has_learnt:
        remedy = "its scores fell, so lower lr or raise train_num" if has_fallen else "raise train_num or lr"
        return (
            f"the run is undertrained, with {final['train_accuracy']:.0%} of its own images right, so the "
            f"best checkpoint has the original weights: {remedy}"
        )
    return "training did not improve the scores, so the best checkpoint has the original weights"


def _gain(before: Record, after: Record) -> int:
    """-1 if any score has fallen by more than its standard error, 1 if one has risen so, and otherwise 0."""
    signs = set()
    for name, old in before["validation"].items():
        new = after["validation"].get(name, {})
        for key in set(ranking.rates_in(old)) & set(ranking.rates_in(new)):
            if abs(new[key] - old[key]) > old[f"std_{key}"]:
                signs.add(1 if new[key] > old[key] else -1)
    return min(signs, default=0)
