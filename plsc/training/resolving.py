"""From the user's settings to all that a run needs to know. It writes nothing."""

from dataclasses import dataclass

from plsc.backbones import Architecture, check_backbone_name
from plsc.checkpoint import Checkpoint
from plsc.checkpoint.manifest import Progress
from plsc.convert import Foreign
from plsc.data import Dataset
from plsc.data.images.alignment import warn_of_whole_photos
from plsc.data.loading.order import ClassGroups, Order, Visits
from plsc.distributed import job
from plsc.errors import UserError
from plsc.own_code import name_of
from plsc.preprocessing import Preprocessing, with_preset
from plsc.settings import Layers, Level, Settings
from plsc.settings.groups import OwnFunctionSettings
from plsc.training import starting_point, suggestions, training_set
from plsc.training.reporting.console import Console
from plsc.training.schedule import Schedule
from plsc.training.teacher import Teacher, open_teacher
from plsc.training.training_set import TrainingSet


@dataclass(frozen=True)
class ResolvedRun:
    settings: Settings
    sources: dict[str, str]  # of the settings that are not left to their defaults
    ranks: int
    data: TrainingSet
    order: Order
    schedule: Schedule
    resumed: Checkpoint | None
    pretrained: Checkpoint | Foreign | None
    teacher: Teacher | None

    @property
    def dataset(self) -> Dataset:
        return self.data.dataset

    @property
    def architecture(self) -> Architecture:
        return Architecture.of(self.settings)

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing.of(self.settings)


def resolve(layers: Layers, resumed: Checkpoint | None, console: Console) -> ResolvedRun:
    """Complete the recipe and the flags with what the weights, the data and the network say."""
    check_backbone_name(name_of(layers.settings.backbone))
    for name in OwnFunctionSettings.model_fields:
        layers.settings.function(name)  # This refuses a function that cannot be imported.
    pretrained = None
    if resumed:
        starting_point.continue_from(resumed, layers)
    elif layers.settings.pretrained:
        pretrained = starting_point.open_pretrained(layers)
    else:
        named = {
            name: getattr(layers.settings, name)
            for name in filter(layers.has, ("preprocessing", "channel_order"))
        }
        layers.add(Level.SUGGESTED, "preprocessing", **with_preset(named))
    starting_point.pin_the_teacher(layers, resumed)
    teacher = open_teacher(layers.settings, resumed)
    if teacher and not resumed:
        teacher.shape_the_student(layers)
    if resumed:
        data = training_set.open_again(layers, resumed, console)
    else:
        data = training_set.open_fresh(layers, pretrained, console)
    ranks = layers.settings.ranks or job.world_size()
    suggestions.from_the_data(layers, data.dataset, ranks)
    suggestions.from_the_network(layers, len(data.dataset), ranks)

    settings = layers.settings
    if teacher:
        teacher.refuse_other_input(settings.input_array)
    if settings.whiten:
        _refuse_whitening(settings)
    if settings.input_array and settings.val_targets:
        raise UserError(
            f"val_targets are images, and the model takes {settings.input_array}: use holdout_share"
        )
    warn_of_whole_photos(data.dataset.images, settings.image_size)
    start = resumed.manifest.progress if resumed else Progress()
    schedule = Schedule(settings, ranks, len(data.dataset), start)
    order: Order = Visits(settings.images_per_visit, schedule.images_per_step)
    if settings.images_per_class:
        order = ClassGroups(data.dataset.class_ends, settings.images_per_class, settings.batch_size, ranks)
    return ResolvedRun(settings, layers.sources(), ranks, data, order, schedule, resumed, pretrained, teacher)


def _refuse_whitening(settings: Settings) -> None:
    """Refuse the runs in which whitening cannot work."""
    architecture = Architecture.of(settings)
    if not architecture.can_be_whitened:
        raise UserError(
            f"whiten needs an IResNet, a MobileFaceNet or a small network, not {architecture.backbone}"
        )
    if settings.teacher or settings.freeze_backbone:
        raise UserError("whiten changes the embeddings, which a teacher or freeze_backbone is meant to keep")
    if settings.sub_centers > 1:
        raise UserError("whiten moves each centre to its class's mean, which would undo sub_centers")
