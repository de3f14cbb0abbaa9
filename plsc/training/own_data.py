"""The `data` of `plsc.train` as a training set, and the settings that follow from it."""

from plsc.data.dataset import StoredDataset
from plsc.data.formats.arrays import OwnItems
from plsc.declarations import default
from plsc.declarations.groups import AugmentationSettings
from plsc.declarations.values import image_size_of
from plsc.errors import UserError
from plsc.settings import Settings

_FOR_IMAGES = {
    **{name: default(name) for name in (*AugmentationSettings.model_fields, "input_mean", "input_std")},
    "channel_order": default("channel_order"),
    "random_mirror": False,
}


def open_own_data(settings: Settings) -> tuple[Settings, StoredDataset, list[str]]:
    """Also returns the given settings that apply only to images, and have been turned off."""
    items = OwnItems(settings.data, settings.num_classes)
    kind, is_built_in = items.kind, settings.architecture.is_built_in
    if "input_array" in settings.model_fields_set:  # by the weights that the run starts from
        as_images = not settings.input_array
        if not (kind.is_rgb if as_images else kind == settings.input_array):
            wanted = settings.input_array or "images, as uint8 [height, width, 3]"
            raise UserError(f"data holds arrays of {kind}, but the pretrained weights take {wanted}")
    else:
        as_images = is_built_in and kind.is_rgb
    dataset = items.dataset(settings.num_classes, as_images)
    if len(dataset.class_ends) == 1 and not settings.teacher:
        raise UserError(f"every item of data has the label {dataset.class_ids[0]}")
    if as_images:
        return settings.with_unset(image_size=kind.shape[:2]), dataset, []
    if is_built_in:
        if kind.dtype != "float32" or len(kind.shape) != 3 or kind.shape[0] != 3:
            raise UserError(
                f"data holds arrays of {kind}, but backbone {settings.backbone} takes "
                "uint8 [height, width, 3] or float32 [3, height, width]; give a backbone of your own"
            )
        settings = settings.with_values(image_size=image_size_of(kind.shape[1:]))
    given = settings.model_fields_set & _FOR_IMAGES.keys()
    unused = sorted(name for name in given if getattr(settings, name) != _FOR_IMAGES[name])
    return settings.with_values(**_FOR_IMAGES, input_array=kind), dataset, unused
