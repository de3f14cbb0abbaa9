"""`fit_to_data`: the batch, the sample and the length of a run, from the size of its data."""

from plsc import launcher
from plsc.data import Dataset
from plsc.options.values import Span
from plsc.settings import Settings

_BATCHES = (8, 64)
_EPOCHS = 10
_FEWEST_STEPS, _MANY_STEPS = 200, 20_000
_ENOUGH_NEGATIVES, _LEAST_RATIO = 8192, 0.1


def fitted(settings: Settings, dataset: Dataset) -> Settings:
    """Only settings that were not given change."""

    def with_unset(**values: object) -> Settings:
        return settings.model_copy(
            update={name: values[name] for name in values.keys() - settings.model_fields_set}
        )

    if not settings.fit_to_data:
        return settings
    share = len(dataset) // launcher.ranks()
    batch = min(max(2 ** (share // 8).bit_length() // 2, _BATCHES[0]), _BATCHES[1], max(share, 1))
    settings = with_unset(batch_size=batch)
    epoch = max(share // (settings.batch_size * settings.accumulate_steps), 1)
    steps = max(_FEWEST_STEPS, min(_EPOCHS * epoch, max(_MANY_STEPS, 2 * epoch)))
    settings = with_unset(train_num=Span(steps, "step"))
    in_epochs = (settings.train_num.unit or settings.train_unit) == "epoch"
    steps = round(settings.train_num.count * (epoch if in_epochs else 1))
    return with_unset(
        sample_ratio=min(1.0, max(_LEAST_RATIO, round(_ENOUGH_NEGATIVES / dataset.num_classes, 2))),
        warmup_num=Span(steps // 10, "step"),
        validation_interval_step=min(max(steps // 5, 1), settings.validation_interval_step),
    )
