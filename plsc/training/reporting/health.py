"""Plain words for a run that is going wrong."""

from collections.abc import Iterator
from statistics import fmean

from plsc.training.reporting.metrics import Record
from plsc.training.schedule import Schedule

# The keys of `LargeScaleClassifier.health` in a record.
HEALTH = ("train_accuracy", "center_angle", "embedding_norm", "pair_similarity")

_SETTLING_STEPS = (100, 5000)
_COLLAPSED_SIMILARITY, _COLLAPSED_NORM = 0.9, 1e-3
_LEAST_FALL = 0.05
_LEARNT = 0.8  # With this accuracy, the loss has no need to fall.


class HealthWatch:
    """Reads a run's records, and gives each warning once."""

    def __init__(self, schedule: Schedule, first_step: int) -> None:
        least, most = _SETTLING_STEPS
        self._judged_from = schedule.warmup_end + min(max(schedule.last_step // 5, least), most)
        self._watches_loss, self._watches_collapse = first_step == 0, True
        self._losses: list[float] = []

    def warnings(self, record: Record) -> Iterator[str]:
        if record["loss"] is None:
            return
        self._losses += [record["loss"]] * self._watches_loss
        if record["step"] < self._judged_from or record.get("train_accuracy", 1) >= _LEARNT:
            return
        similarity, norm = record["pair_similarity"], record["embedding_norm"]
        if self._watches_collapse and (similarity > _COLLAPSED_SIMILARITY or norm < _COLLAPSED_NORM):
            self._watches_collapse = False
            yield (
                f"step {record['step']}: the embeddings have collapsed: different images get nearly "
                "the same one "
                f"(similarity {similarity:.2f}, norm {norm:.2g}). Try a lower lr, a longer "
                "warmup_num or a smaller margin"
            )
        if self._watches_loss and len(self._losses) > 1:
            first, last = self._losses[0], fmean(self._losses[-(len(self._losses) // 4 + 1) :])
            if last > (1 - _LEAST_FALL) * first:
                yield (
                    f"step {record['step']}: the loss is not falling: it was {first:.4g} at the "
                    "start, and is "
                    f"{last:.4g}. Check the labels with `plsc dataset inspect --contact_sheet`, or "
                    "try another lr"
                )
            self._watches_loss = False
