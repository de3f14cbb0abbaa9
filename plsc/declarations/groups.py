"""Every setting, with its type, default, bounds and meaning."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from plsc.declarations.values import (
    Counts,
    Deviations,
    ImageSize,
    Int,
    Keywords,
    Length,
    Lengths,
    Levels,
    NameOrCallable,
    Names,
    OneOf,
    Paths,
    PathText,
    Shares,
    Span,
)

# Each preset's m1, m2, m3 and s in the target's logit s * (cos(m1 * angle + m2) - m3). head/margins.py has
# the functions of those that vary m2 from image to image.
MARGINS = {
    "ArcFace": (1.0, 0.5, 0.0, 64.0),
    "CosFace": (1.0, 0.0, 0.35, 64.0),
    "SphereFace": (1.35, 0.0, 0.0, 64.0),
    "AdaFace": (1.0, 0.4, 0.0, 64.0),
    "MagFace": (1.0, 0.4, 0.0, 64.0),
    "ElasticFace": (1.0, 0.5, 0.0, 64.0),
    "Softmax": (1.0, 0.0, 0.0, 1.0),
}


# Each file there is an optimizer. Importing them would import Paddle.
_OPTIMIZERS = Path(getattr(find_spec("passes"), "origin", "")).with_name("optimizers")
_ENOUGH_CLASSES, _LEAST_RATIO = 8192, 0.1
TEACHER_WEIGHT = 64


def usual_sample_ratio(num_classes: int, has_own_sampler: bool) -> float:
    """A sampler needs classes to choose among, however few there are."""
    enough = min(-(-_ENOUGH_CLASSES * 10**6 // num_classes) / 10**6, 1.0)
    return _LEAST_RATIO if has_own_sampler else max(enough, _LEAST_RATIO)


def _setting(default: Any, meaning: str, **limits: Any) -> Any:
    return Field(default, description=meaning, **limits)


def _choice(meaning: str, *choices: str | None, or_function: bool = False) -> Any:
    """The first is the default."""
    field = _setting(choices[0], meaning)
    field.metadata.append(OneOf(choices, or_function))
    return field


class _Group(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=())


class BackboneSettings(_Group):
    """Backbone"""

    backbone: NameOrCallable = _setting(
        "FresResNet100",
        "A built-in network, or your own Layer or a function that returns one, as module:name.",
    )
    backbone_args: Keywords = _setting({}, "Keywords for your backbone's constructor, as in {depth: 4}.")
    embedding_size: Int = _setting(512, "Length of an embedding.", ge=1, le=65536)
    image_size: ImageSize = _setting(112, "Images are resized to a square of this side, or to HEIGHTxWIDTH.")
    resize_filter: str = _choice(
        "How images are resized: OpenCV's INTER_AREA or INTER_LINEAR, or Pillow's BICUBIC or BILINEAR.",
        "area",
        "bilinear",
        "bicubic",
        "pillow_bilinear",
    )
    input_mean: Levels = _setting(
        [127.5],
        "The network gets (pixel - input_mean) / input_std. One number, or one for each of its channels.",
    )
    input_std: Deviations = _setting([127.5], "Likewise.")
    channel_order: str = _choice("In which the network gets the colours.", "RGB", "BGR")
    dropout: float = _setting(0.0, "Dropout before the embedding layer.", ge=0, lt=1)
    pretrained: PathText | None = _setting(
        None, "A checkpoint, another trainer's weights, an ONNX file or hf:OWNER/NAME, to start from."
    )
    pretrained_centers: bool | None = _setting(
        None,
        "Keep the pretrained class centres of labels that both datasets have. If not set, a centre is kept "
        "only where a shared image shows that the class is the same.",
    )
    freeze_backbone: bool = _setting(
        False, "Train only the centres and any projection. Batch-norm statistics stay too."
    )
    freeze_layers: Names = _setting([], "Layers that stay as they are: names, or the first share, as in 50%.")
    freeze_batch_norm: bool = _setting(False, "Batch norms keep their statistics, scales and biases.")
    center_init: str = _choice(
        "What new centres start as; mean is their classes' mean embedding.", "random", "mean"
    )
    is_static: bool = _setting(True, "Only True: there is no dynamic-graph trainer.")
    classifier: str = _choice("There is no other head.", "LargeScaleClassifier")


class TeacherSettings(_Group):
    """Teacher"""

    teacher: PathText | None = _setting(None, "A model whose embeddings to learn: any that plsc.load takes.")
    teacher_weight: float | None = _setting(
        None,
        f"The loss gains this times the mean of 1 - cos(student, teacher). If not set, {TEACHER_WEIGHT}.",
        gt=0,
    )
    teacher_once: bool = _setting(
        False, "Embed each image with the teacher once, without augmentation, and not in every step."
    )


class HeadSettings(_Group):
    """Head"""

    loss: Any = _choice("The margin.", *MARGINS, or_function=True)
    margin1: float | None = _setting(
        None, "m1 in s * (cos(m1 * angle + m2) - m3), if not the loss's own.", gt=0
    )
    margin2: float | None = _setting(None, "m2, the added angle, if not the loss's own.", ge=0)
    margin3: float | None = _setting(None, "m3, taken from the cosine, if not the loss's own.", ge=0)
    scale: float | None = _setting(None, "s, if not the loss's own.", gt=0)
    sample_ratio: float | None = _setting(
        None,
        "Share of the classes that each step samples. If not set, a step takes all classes up to 8,192, and "
        "beyond that 8,192 or a tenth, whichever is more.",
        gt=0,
        le=1,
    )
    sampler: Any = _choice("What offers the negatives, if not uniform.", None, or_function=True)
    sampling_correction: bool = _setting(
        False, "Weigh the sampled negatives up, so that the full softmax's probabilities are learned."
    )
    sub_centers: Int = _setting(1, "Centres for each class; an image counts against the nearest.", ge=1)
    interclass_filtering_threshold: float = _setting(
        0.0, "Filter out negatives whose cosine is above this; 0 is off.", ge=0, le=1
    )
    model_parallel: bool = _setting(True, "Shard the centres over the ranks.")
    center_update: str = _choice("How centres are updated.", "lazy", "sparse_momentum", "dense", "sampled")
    kernels: str = _choice("Native kernels, or stock Paddle ops (graph).", "auto", "native", "graph")
    bfloat16_products: bool = _setting(
        False, "Round the factors of the head's products to bfloat16. For CPUs with AVX-512 BF16."
    )
    center_dtype: str = _choice("How centres are stored.", "float32", "bfloat16")
    center_momentum: float | None = _setting(None, "The centres' momentum, if not `momentum`.", ge=0, lt=1)
    center_lr_scale: float = _setting(1.0, "The centres' learning rate, as a multiple of the run's.", ge=0)


class OptimizerSettings(_Group):
    """Optimizer"""

    optimizer: str = _choice(
        "The optimizer. sgdw is momentum with decoupled weight decay, and adagrad's decay is decoupled too.",
        *dict.fromkeys(["momentum", "sgdw", *sorted(file.stem for file in _OPTIMIZERS.glob("[a-z]*.py"))]),
    )
    weight_decay: float = _setting(5e-4, "Weight decay, of backbone and centres.", ge=0)
    decay_norms_and_biases: bool = _setting(
        True, "For adamw. False exempts the backbone's vectors from decay."
    )
    momentum: float = _setting(0.9, "For momentum and sgdw.", ge=0, lt=1)
    use_nesterov: bool = _setting(False, "Nesterov's form of momentum.")
    adam_beta1: float = _setting(0.9, "For adamw.", ge=0, lt=1)
    adam_beta2: float = _setting(0.999, "For adamw.", ge=0, lt=1)
    adam_epsilon: float = _setting(1e-8, "For adamw.", gt=0)
    grad_norm_clip: float | None = _setting(
        None, "Limit on the norm of all gradients, the centres' included. It slows the head down.", ge=0
    )
    backbone_grad_clip: float | None = _setting(
        None, "Limit on the norm of the backbone's gradients alone, as in arcface_torch.", ge=0
    )
    accumulate_steps: Int = _setting(1, "Batches that each step averages.", ge=1)


class ScheduleSettings(_Group):
    """Schedule"""

    lr: float = _setting(0.1, "The real rate is lr * images in a step / lr_batch_size.", ge=0)
    lr_batch_size: Int = _setting(512, "The images in a step, over all ranks, that lr is meant for.", ge=1)
    backbone_lr_scale: float = _setting(
        1.0, "The backbone's rate as a multiple of that. The centres keep theirs.", gt=0
    )
    fit_to_data: bool = _setting(
        False,
        "Choose a batch size, a length and a validation interval that suit fine-tuning, where not set.",
    )
    fit_to_network: bool = _setting(
        False, "Choose an optimizer, rates and a decay that suit fine-tuning this backbone, where not set."
    )
    lr_schedule: str = _choice("The decay after the warm-up.", "step", "polynomial", "cosine")
    lr_decay: float = _setting(0.1, "step: the factor at each boundary.", gt=0, le=1)
    lr_power: float = _setting(2.0, "polynomial: the power.", gt=0)
    train_unit: str = _choice("Unit of the next three, where they name none.", "step", "epoch")
    train_num: Length = _setting(
        Span(180000, "step"), "Length of the run. If not set, it is 30 epochs, from 200 steps to the default."
    )
    warmup_num: Length = _setting(
        Span(1000, "step"), "Length of the linear warm-up from 0. If not set, at most a tenth of the run."
    )
    decay_boundaries: Lengths = _setting(
        [Span(steps, "step") for steps in (100000, 140000, 160000)], "step: where the rate falls."
    )


class DeviceSettings(_Group):
    """Device and mixed precision"""

    device: str = _choice("auto takes a GPU if there is one.", "auto", "cpu", "gpu")
    data_format: str = _choice(
        "Layout inside the backbone on a GPU; if not set, NHWC in float16 and NCHW otherwise.", "NHWC", "NCHW"
    )
    side_streams: bool = _setting(True, "On a GPU, exchange and sample beside the backbone's work.")
    fp16: bool = _setting(True, "Mixed precision and loss scaling. On a CPU, loss scaling alone.")
    amp_dtype: str = _choice("The low-precision type.", "float16", "bfloat16")
    init_loss_scaling: float = _setting(128.0, "The first loss scale.", ge=1, le=2.0**127)
    max_loss_scaling: float = _setting(
        128.0, "The scale's ceiling; if not set, at least its start.", ge=1, le=2.0**127
    )
    use_dynamic_loss_scaling: bool = _setting(True, "Let the scale rise and fall.")
    incr_every_n_steps: Int = _setting(2000, "Finite steps in a row before the scale rises.", ge=1)
    decr_every_n_nan_or_inf: Int = _setting(1, "Overflows before the scale falls.", ge=1)
    incr_ratio: float = _setting(2.0, "Factor of a rise.", ge=1)
    decr_ratio: float = _setting(0.5, "Factor of a fall; the floor is 1.", gt=0, le=1)
    custom_white_list: Names = _setting([], "Further ops to run in low precision.")
    custom_black_list: Names = _setting([], "Further ops to keep in float32.")


class DataSettings(_Group):
    """Data"""

    data_dir: Paths = _setting(
        [], "RecordIO sets, class-per-folder trees, shards or folders with a label list."
    )
    label_file: Paths = _setting([], "The label list of each data_dir, if not its label.txt.")
    label_column: str | None = _setting(
        None, "Which column of a list or parquet file is the label, by number from 1 or by heading."
    )
    class_depth: Int | None = _setting(
        None, "In nested folders, the level that names the class: 1 for PERSON/video/1.jpg.", ge=1
    )
    merge_classes: PathText | None = _setting(
        None, "A CSV file of `plsc dataset duplicates`. The two classes of each row become one."
    )
    is_bin: bool = _setting(False, "Not needed: arcface_paddle's .bin images are recognised by content.")
    num_classes: Int | None = _setting(None, "Read from the data if not given.", ge=1, lt=2**31)
    use_synthetic_dataset: bool = _setting(False, "Train on num_classes generated identities.")
    dataset: str | None = _setting(None, "A name for the log.")
    batch_size: Int = _setting(64, "Images in a batch, on each rank.", ge=1)
    images_per_visit: Int = _setting(
        1,
        "Images of a class that come in consecutive steps. Raise it if each class is seen only a few times.",
        ge=1,
        le=1024,
    )
    num_workers: Int = _setting(8, "Decoding processes of each rank; 0 decodes in the trainer.", ge=0, le=256)
    max_broken_share: float = _setting(0.01, "Stop when more of the images than this are broken.", ge=0, le=1)
    seed: Int = _setting(0, "Fixes start values, data order, augmentation and sampling.", ge=0, lt=2**31)


class AugmentationSettings(_Group):
    """Augmentation"""

    random_mirror: bool = _setting(True, "Mirror half of the images, and validate with mirror images too.")
    random_crop: float = _setting(0.0, "Most of each side that is cut off, as a share.", ge=0, le=0.9)
    color_jitter: float = _setting(
        0.0, "Brightness, contrast and saturation are multiplied by 1 +- this.", ge=0, le=1
    )
    low_resolution: float = _setting(
        0.0, "Share of the images that are shrunk and enlarged again.", ge=0, le=1
    )
    rotation_jitter: float = _setting(0.0, "Most rotation, in degrees.", ge=0, le=180)
    scale_jitter: float = _setting(0.0, "Width and height are multiplied by 1 +- this.", ge=0, le=0.9)
    shear_jitter: float = _setting(0.0, "Most shear, in degrees.", ge=0, le=60)
    shift_jitter: float = _setting(0.0, "Most shift, as a share of the side.", ge=0, le=0.5)
    elastic_jitter: float = _setting(
        0.0, "Largest local distortion of the image, as a share of its shorter side.", ge=0, le=0.125
    )
    stroke_jitter: float = _setting(
        0.0, "Largest thickening or thinning of strokes, in pixels on each side.", ge=0, le=1
    )
    jitter_fill: Int | None = _setting(
        None, "Grey level of what jitter uncovers, if not the edge repeated.", ge=0, le=255
    )


class ValidationSettings(_Group):
    """Validation"""

    do_validation_while_train: bool = _setting(True, "Validate at intervals and at the last step.")
    validation_interval_step: Int = _setting(2000, "Steps between validations.", ge=1)
    val_targets: Names = _setting(["lfw", "cfp_fp", "agedb_30"], "Validation sets, or `generated`.")
    holdout_share: float = _setting(
        0.0,
        "Share of the images to validate on. Whole classes are held out of training, 1,000 at most.",
        ge=0,
        lt=1,
    )
    validate_first: bool | None = _setting(
        None, "Also validate before the first step. If not set, this happens with pretrained weights."
    )
    val_dir: Paths = _setting([], "Where they are, if not in data_dir.")
    fars: Shares = _setting([], "False-accept rates to report TAR at, if not those usual for the set.")
    top_k: Counts = _setting([1, 5, 10], "Ranks to report for an identification set.")


class OwnFunctionSettings(_Group):
    """Your own functions"""

    transform: Any = _choice("Changes each training image: function(image, rng).", None, or_function=True)
    extra_loss: Any = _choice("Is added to the loss: function(embeddings, labels).", None, or_function=True)
    on_log: Any = _choice("Gets each record of metrics.jsonl: function(record).", None, or_function=True)


class OutputSettings(_Group):
    """Output and faults"""

    output: PathText | None = _setting(None, "The run's folder, if not output/RECIPE.")
    dry_run: bool = _setting(False, "Print the plan, the data, the length and the memory, and write nothing.")
    verbose: bool = _setting(False, "Also print what each pass did, which train.log has anyway.")
    logdir: PathText | None = _setting(None, "VisualDL's folder, if not OUTPUT/visualdl.")
    log_interval_step: Int = _setting(10, "Steps between records of metrics.jsonl.", ge=1)
    save_interval_step: Int = _setting(2000, "Steps between checkpoints; 0 for none but the last.", ge=0)
    max_num_last_checkpoint: Int = _setting(3, "Checkpoints to keep, beside the best.", ge=1)
    resume: bool = _setting(False, "Continue from the newest whole checkpoint, if there is one.")
    checkpoint_dir: PathText | None = _setting(
        None, "What resume starts from while output has no checkpoint."
    )
    max_skipped_steps: Int = _setting(30, "Stop after this many non-finite steps in a row.", ge=1)
    stall_timeout: Int = _setting(600, "End a rank after this many seconds without progress; 0 never.", ge=0)


GROUPS: tuple[type[_Group], ...] = tuple(_Group.__subclasses__())
