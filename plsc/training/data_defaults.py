"""The settings that follow from the data when the user does not set them."""

from plsc import launcher
from plsc.data import Dataset
from plsc.declarations import default
from plsc.declarations.groups import usual_sample_ratio
from plsc.declarations.values import Span
from plsc.settings import Settings

# A resumed run keeps what these were, even if a later release or other ranks would choose otherwise.
FOLLOW_THE_DATA = ("sample_ratio", "train_num", "warmup_num", "decay_boundaries")
FITTED_FOR_TUNING = ("batch_size", "validation_interval_step")

_FEWEST_STEPS, _EPOCHS = 200, 30
_TUNING_BATCHES, _TUNING_EPOCHS, _MANY_TUNING_STEPS = (8, 64), 10, 20_000


def with_data_defaults(settings: Settings, dataset: Dataset) -> Settings:
    share, usual_steps = len(dataset) // launcher.ranks(), default("train_num").count
    if settings.fit_to_data:
        least, most = _TUNING_BATCHES
        settings = settings.with_unset(
            batch_size=min(max(2 ** (share // 8).bit_length() // 2, least), most, max(share, 1))
        )
    epoch = max(share // (settings.batch_size * settings.accumulate_steps), 1)
    if "train_num" in settings.model_fields_set:
        in_epochs = (settings.train_num.unit or settings.train_unit) == "epoch"
        steps = round(settings.train_num.count * (epoch if in_epochs else 1))
    else:
        for_tuning = min(_TUNING_EPOCHS * epoch, max(_MANY_TUNING_STEPS, 2 * epoch))
        steps = max(_FEWEST_STEPS, for_tuning if settings.fit_to_data else min(_EPOCHS * epoch, usual_steps))
        boundaries = [Span(each.count * steps // usual_steps, "step") for each in default("decay_boundaries")]
        settings = settings.with_unset(train_num=Span(steps, "step"), decay_boundaries=boundaries)
    if settings.fit_to_data:
        interval = min(max(steps // 5, 1), settings.validation_interval_step)
        settings = settings.with_unset(
            warmup_num=Span(steps // 10, "step"), validation_interval_step=interval
        )
    ratio = settings.sample_ratio or usual_sample_ratio(dataset.num_classes, bool(settings.sampler))
    settings = settings.with_unset(warmup_num=Span(min(steps // 10, default("warmup_num").count), "step"))
    return settings.model_copy(update={"sample_ratio": ratio})
