"""Every setting, with its type, default, bounds and meaning."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from plsc.settings.values import (
    Counts,
    Deviations,
    ImageSize,
    Int,
    Kernels,
    Keywords,
    Length,
    Lengths,
    Levels,
    NameOrCallable,
    Names,
    OneOf,
    Paths,
    PathText,
    Score,
    Shares,
    Span,
    Word,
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
    "ArcFaceTorch": (1.0, 0.5, 0.0, 64.0),
}
# The inputs that `preprocessing` names.
PRESETS: dict[str, dict[str, Any]] = {
    "insightface": {"channel_order": "RGB", "input_mean": [127.5], "input_std": [127.5]},
    "adaface": {"channel_order": "BGR", "input_mean": [127.5], "input_std": [127.5]},
    "imagenet": {
        "channel_order": "RGB",
        "input_mean": [123.675, 116.28, 103.53],
        "input_std": [58.395, 57.12, 57.375],
    },
    "raw": {"channel_order": "RGB", "input_mean": [0.0], "input_std": [1.0]},
}


# Each file there is an optimizer. Importing them would import Paddle.
_OPTIMIZERS = Path(getattr(find_spec("passes"), "origin", "")).with_name("optimizers")
_ENOUGH_CLASSES = 8192
_LEAST_RATIO = 0.1
TEACHER_WEIGHT = 32
# Two workers feed an H100 with aligned faces. Larger images need more, as far as there are cores for them.
LEAST_WORKERS = 2
MOST_WORKERS = 8


def usual_sample_ratio(num_classes: int, has_own_sampler: bool) -> float:
    """A sampler needs classes to choose among, however few there are."""
    if has_own_sampler:
        return _LEAST_RATIO
    millionths = -(-_ENOUGH_CLASSES * 10**6 // num_classes)  # rounded up
    enough = min(millionths / 10**6, 1.0)
    return max(enough, _LEAST_RATIO)


def _setting(default: Any, meaning: str, **limits: Any) -> Any:
    return Field(default, description=meaning, **limits)


def _choice(meaning: str, *choices: str | None, or_function: bool = False) -> Any:
    """A setting that takes one of `choices`. The first is the default."""
    field = _setting(choices[0], meaning)
    field.metadata.append(OneOf(choices, or_function))
    return field


class _Group(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=())


class BackboneSettings(_Group):
    """Backbone"""

    backbone: NameOrCallable = _setting(
        "FresResNet100",
        "The network that turns an image into an embedding. Give a built-in name such as FresResNet50, mbf "
        "or SmallNet, or your own Layer as module:name.",
    )
    backbone_args: Keywords = _setting(
        {}, "Keyword arguments for your own backbone's constructor, as in {depth: 4}."
    )
    embedding_size: Int = _setting(512, "The number of dimensions of an embedding.", ge=1, le=65536)
    image_size: ImageSize = _setting(
        112, "The size that images are resized to: the side of a square, or HEIGHTxWIDTH."
    )
    resize_filter: str = _choice(
        "The interpolation for resizing. area and bilinear are OpenCV's, and the other two are Pillow's.",
        "area",
        "bilinear",
        "bicubic",
        "pillow_bilinear",
    )
    resize_mode: str = _choice(
        "How an image of another shape is fitted. stretch changes its shape. crop keeps its shape, and takes "
        "its centre.",
        "stretch",
        "crop",
    )
    crop_share: float = _setting(
        1.0, "The fraction of the resized image's side that is kept, around its centre.", ge=0.1, le=1
    )
    crop_rounding: str = _choice(
        "How a crop's offset of half a pixel is rounded: down as in transformers, or to even as in timm.",
        "down",
        "even",
    )
    preprocessing: str | None = _choice(
        "The network's input, in one word. insightface is RGB from -1 to 1, adaface is BGR from -1 to 1, "
        "imagenet is RGB with ImageNet's mean and deviation, and raw is RGB from 0 to 255. The next three "
        "settings override it.",
        None,
        *PRESETS,
    )
    input_mean: Levels = _setting(
        [127.5],
        "The mean that is subtracted from pixel values (0 to 255). Give one number, or one for each channel.",
    )
    input_std: Deviations = _setting(
        [127.5],
        "The standard deviation that pixels are divided by, after the mean is subtracted. Give one number, "
        "or one for each channel.",
    )
    channel_order: str = _choice("The order of the colour channels that the network takes.", "RGB", "BGR")
    output_name: str | None = _setting(None, "The output of an ONNX model that is the embedding.")
    dropout: float = _setting(
        0.0,
        "The dropout rate before the embedding layer. For a ViT, it is the rate of stochastic depth.",
        ge=0,
        lt=1,
    )
    patch_masking: float = _setting(
        0.0, "For a face ViT, the fraction of each image's patches that training leaves out.", ge=0, lt=1
    )
    follow_arcface_torch: bool = _setting(
        False,
        "Start an IResNet or a face ViT from arcface_torch's initial weights, keep the scale of an IResNet's "
        "last norm at 1, and take each step's learning rate at its last batch.",
    )
    pretrained: PathText | None = _setting(
        None,
        "The weights to start from: a checkpoint, a run's folder for its best checkpoint, another trainer's "
        "weights, an ONNX file, or a Hugging Face model as hf:OWNER/NAME.",
    )
    pretrained_centers: bool | None = _setting(
        None,
        "Keep the pretrained class centres of labels that both datasets have. If not set, a centre is kept "
        "only where a shared image shows that the class is the same.",
    )
    freeze_backbone: bool = _setting(
        False,
        "Freeze the backbone and its batch-norm statistics. Only the class centres and any projection train.",
    )
    freeze_layers: Names = _setting(
        [], "The layers to freeze. Give their names, or a percentage such as 50% to freeze the first half."
    )
    freeze_batch_norm: bool = _setting(False, "Freeze the statistics, scales and biases of all batch norms.")
    whiten: bool = _setting(
        False,
        "After the last step, shrink the directions in which the embeddings of a class differ. It rewrites "
        "the last linear layer and its batch norm, of an IResNet, a MobileFaceNet or a small network.",
    )
    center_init: str = _choice(
        "How new class centres are initialised. With mean, a centre starts at its class's mean embedding.",
        "random",
        "mean",
    )
    is_static: bool = _setting(
        True,
        "Accepted for arcface_paddle's scripts. It must be True, because there is no dynamic-graph trainer.",
    )
    classifier: str = _choice(
        "Accepted for arcface_paddle's scripts. There is only one classifier.", "LargeScaleClassifier"
    )


class TeacherSettings(_Group):
    """Teacher"""

    teacher: PathText | None = _setting(
        None, "The teacher model for distillation. It can be anything that plsc.load opens."
    )
    teacher_weight: float | None = _setting(
        None,
        "The weight of the distillation loss, which is the mean of 1 - cos(student, teacher). If not set, it "
        f"is {TEACHER_WEIGHT}.",
        gt=0,
    )
    teacher_once: bool = _setting(
        False,
        "Compute the teacher's embeddings once, without augmentation, instead of in every step. This is "
        "faster.",
    )


class HeadSettings(_Group):
    """Head"""

    loss: Any = _choice("The margin loss.", *MARGINS, or_function=True)
    margin1: float | None = _setting(
        None,
        "Overrides the loss's multiplicative angular margin, m1 in s * (cos(m1 * angle + m2) - m3).",
        gt=0,
    )
    margin2: float | None = _setting(
        None, "Overrides the loss's additive angular margin m2, in radians.", ge=0
    )
    margin3: float | None = _setting(None, "Overrides the loss's additive cosine margin m3.", ge=0)
    scale: float | None = _setting(
        None, "Overrides the loss's scale s, by which cosines are multiplied to give logits.", gt=0
    )
    sample_ratio: float | None = _setting(
        None,
        "The fraction of the classes that each step samples (Partial FC). If not set, a step takes a tenth "
        "of the classes, but at least 8,192, or all of them if there are fewer. With a `sampler`, it takes "
        "a tenth.",
        gt=0,
        le=1,
    )
    sampler: Any = _choice(
        "Chooses the negative classes, in place of uniform sampling.", None, or_function=True
    )
    sampling_correction: bool = _setting(
        False,
        "Correct the logits of the sampled negatives, so that the model learns the full softmax's "
        "probabilities.",
    )
    sub_centers: Int = _setting(
        1,
        "The number of centres for each class (sub-center ArcFace). An image is compared with the nearest "
        "one.",
        ge=1,
    )
    interclass_filtering_threshold: float = _setting(
        0.0, "Ignore negative classes whose cosine is above this value. 0 turns the filter off.", ge=0, le=1
    )
    model_parallel: bool = _setting(
        True, "Shard the class centres across the ranks. If False, every rank holds all of them."
    )
    center_update: str = _choice(
        "How the class centres are updated. lazy, sparse_momentum and dense give the same results, and lazy "
        "is the fastest of them. sampled changes only the sampled centres, which gives other results.",
        "lazy",
        "sparse_momentum",
        "dense",
        "sampled",
    )
    kernels: Kernels = _setting(
        "auto",
        "Which native C++ and CUDA kernels to use. auto takes all that work, and Paddle's built-in ops for "
        "the others. native takes all, and stops if one does not work. graph takes none. A list of families "
        "is like native for those, and like graph for the rest.",
    )
    bfloat16_products: bool = _setting(
        False, "Compute the head's matrix products from bfloat16 inputs. This needs a CPU with AVX-512 BF16."
    )
    center_dtype: str = _choice(
        "The type in which the class centres are stored. bfloat16 halves their memory.", "float32", "bfloat16"
    )
    center_momentum: float | None = _setting(
        None,
        "The momentum of the class centres, if it should differ from `momentum`. With the usual "
        "`center_update`, 0 halves their memory.",
        ge=0,
        lt=1,
    )
    center_lr_scale: float = _setting(
        1.0, "The learning rate of the class centres, as a multiple of `lr`.", ge=0
    )


class OptimizerSettings(_Group):
    """Optimizer"""

    optimizer: str = _choice(
        "The optimizer. momentum is SGD with momentum and L2 decay. The others use decoupled weight decay.",
        *dict.fromkeys(["momentum", "sgdw", *sorted(file.stem for file in _OPTIMIZERS.glob("[a-z]*.py"))]),
    )
    weight_decay: float = _setting(5e-4, "The weight decay of the backbone and the class centres.", ge=0)
    decay_norms_and_biases: bool = _setting(
        True, "Apply weight decay to the backbone's norm layers and biases too. False needs adamw."
    )
    momentum: float = _setting(
        0.9, "The momentum coefficient of the optimizers momentum and sgdw.", ge=0, lt=1
    )
    use_nesterov: bool = _setting(False, "Use Nesterov momentum.")
    adam_beta1: float = _setting(0.9, "AdamW's decay rate for the first moment.", ge=0, lt=1)
    adam_beta2: float = _setting(0.999, "AdamW's decay rate for the second moment.", ge=0, lt=1)
    adam_epsilon: float = _setting(1e-8, "The small constant that AdamW adds to the denominator.", gt=0)
    grad_norm_clip: float | None = _setting(
        None,
        "Clip the global norm of all gradients, including the class centres'. This makes the head slower.",
        ge=0,
    )
    backbone_grad_clip: float | None = _setting(
        None, "Clip the global norm of the backbone's gradients only, as arcface_torch does.", ge=0
    )
    accumulate_steps: Int = _setting(
        1, "Gradient accumulation: the number of batches that are averaged for each update.", ge=1
    )


class ScheduleSettings(_Group):
    """Schedule"""

    lr: float = _setting(
        0.1,
        "The learning rate for a global batch of `lr_batch_size` images. It is scaled linearly to the real "
        "batch.",
        ge=0,
    )
    lr_batch_size: Int = _setting(512, "The global batch size that `lr` refers to.", ge=1)
    backbone_lr_scale: float = _setting(
        1.0, "The learning rate of the backbone, as a multiple of `lr`.", gt=0
    )
    fit_to_data: bool = _setting(
        False,
        "For fine-tuning, choose the batch size, the length and the validation interval from the size of "
        "the data, and augment it with affine distortions. Settings that you give are kept.",
    )
    fit_to_network: bool = _setting(
        False,
        "For fine-tuning, choose the optimizer, its rates and its weight decay from the kind of backbone, "
        "freeze pretrained batch norms, and whiten. Settings that you give are kept.",
    )
    lr_schedule: str = _choice(
        "How the learning rate decays after the warm-up.", "step", "polynomial", "cosine"
    )
    lr_decay: float = _setting(
        0.1,
        "For the step schedule, the factor that multiplies the learning rate at each boundary.",
        gt=0,
        le=1,
    )
    lr_power: float = _setting(2.0, "For the polynomial schedule, the exponent.", gt=0)
    train_unit: str = _choice(
        "The unit of `train_num`, `warmup_num` and `decay_boundaries` when they are plain numbers.",
        "step",
        "epoch",
    )
    train_num: Length = _setting(
        Span(180000, "step"),
        "The length of training, as in '20 epochs' or '5000 steps'. If not set, it is 30 epochs, but at "
        "least 200 and at most 180,000 steps.",
    )
    warmup_num: Length = _setting(
        Span(1000, "step"),
        "The length of the linear learning-rate warm-up. If not set, it is 1,000 steps, but at most a "
        "tenth of the run.",
    )
    decay_boundaries: Lengths = _setting(
        [Span(steps, "step") for steps in (100000, 140000, 160000)],
        "For the step schedule, the points at which the learning rate drops. The default is scaled to the "
        "run's length unless you set `train_num`.",
    )


class DeviceSettings(_Group):
    """Device and mixed precision"""

    device: str = _choice("The device to run on. auto uses a GPU if there is one.", "auto", "cpu", "gpu")
    data_format: str = _choice(
        "The tensor layout inside the backbone on a GPU. If not set, it is NHWC in mixed precision, "
        "and NCHW in float32. bfloat16 without the native batch norm also takes NCHW.",
        "NHWC",
        "NCHW",
    )
    side_streams: bool = _setting(
        True,
        "On a GPU, run communication and class sampling on separate streams, overlapped with the backbone.",
    )
    fp16: bool = _setting(
        True,
        "Train with mixed precision and loss scaling. A CPU computes in float32 and only scales the loss.",
    )
    amp_dtype: str = _choice("The half-precision type for mixed precision.", "float16", "bfloat16")
    init_loss_scaling: float = _setting(128.0, "The initial loss scale.", ge=1, le=2.0**127)
    max_loss_scaling: float = _setting(
        128.0,
        "The largest loss scale. If not set, it is 128, but at least `init_loss_scaling`.",
        ge=1,
        le=2.0**127,
    )
    use_dynamic_loss_scaling: bool = _setting(
        True, "Lower the loss scale after an overflow, and raise it again after steps without one."
    )
    incr_every_n_steps: Int = _setting(
        2000,
        "The number of consecutive steps without an overflow after which the loss scale is raised.",
        ge=1,
    )
    decr_every_n_nan_or_inf: Int = _setting(
        1, "The number of overflows after which the loss scale is lowered.", ge=1
    )
    incr_ratio: float = _setting(2.0, "The factor by which the loss scale is raised.", ge=1)
    decr_ratio: float = _setting(
        0.5, "The factor by which the loss scale is lowered. The scale never falls below 1.", gt=0, le=1
    )
    custom_white_list: Names = _setting([], "The names of additional ops to run in half precision.")
    custom_black_list: Names = _setting([], "The names of additional ops to keep in float32.")


class DataSettings(_Group):
    """Data"""

    data_dir: Paths = _setting(
        [],
        "The training data: a folder with one subfolder for each class, a RecordIO set, a label list, or "
        "tar or parquet shards. Separate several datasets with commas.",
    )
    label_file: Paths = _setting(
        [],
        "The label list of each `data_dir`, if it is not label.txt. Several lists of one folder are one set.",
    )
    layout: str | None = _setting(
        None,
        "The name of a public set's layout, such as market1501 or sop. `folders` says that the folders are "
        "the classes, and `shards` that the tar or parquet files are the data, whatever lies beside them.",
    )
    label_column: Word | None = _setting(
        None,
        "The column of a label list or parquet file that holds the label. Give its heading, or its number "
        "from 1. With `path`, each image's folder is its label.",
    )
    split: Names = _setting(
        [],
        "The split to read, by its value in a column or by its folder's name. Separate several with commas.",
    )
    split_column: Word | None = _setting(
        None,
        "The column that holds the split, by its heading or its number from 1. With `path`, the folders in a "
        "list's paths hold it. With `none`, the data has no splits.",
    )
    camera_column: Word | None = _setting(
        None,
        "The column that holds the camera, by its heading or its number from 1. With `path`, the file names "
        "hold it. With `none`, cameras are ignored.",
    )
    class_depth: Int | None = _setting(
        None, "For nested folders, the level that names the class. It is 1 for PERSON/video/1.jpg.", ge=1
    )
    literal_labels: bool = _setting(
        False,
        "Take labels as they are stored: the names 08 and 8 are two classes, -1 is a class in a "
        "re-identification set too, and a parquet file's numbers are not replaced by their names.",
    )
    merge_classes: PathText | None = _setting(
        None, "A CSV file written by `plsc dataset duplicates`. The two classes of each row are merged."
    )
    is_bin: bool = _setting(
        False,
        "Accepted for arcface_paddle's scripts. It has no effect, because .bin images are recognised by "
        "content.",
    )
    num_classes: Int | None = _setting(
        None, "The number of classes. If not set, it is read from the data.", ge=1, lt=2**31
    )
    use_synthetic_dataset: bool = _setting(
        False, "Train on generated images of `num_classes` identities, in place of `data_dir`."
    )
    dataset: str | None = _setting(None, "A name for the dataset, which is only shown in the log.")
    batch_size: Int = _setting(
        64, "The number of images in a batch, on each rank (each GPU or process).", ge=1
    )
    images_per_visit: Int = _setting(
        1,
        "The number of images of one class that are placed in consecutive steps. Raise it if training sees "
        "each class only a few times.",
        ge=1,
        le=1024,
    )
    images_per_class: Int | None = _setting(
        None,
        "Make each batch hold this many images of each of its classes, as a triplet or contrastive "
        "`extra_loss` needs. `batch_size` must be a multiple of it.",
        ge=2,
    )
    num_workers: Int | None = _setting(
        None,
        "The number of data-loading processes for each rank. With 0, the trainer loads the images itself. "
        f"If not set, it is the rank's share of the cores less one, from {LEAST_WORKERS} to {MOST_WORKERS}.",
        ge=0,
        le=256,
    )
    max_broken_share: float = _setting(
        0.01, "Stop if this fraction of the images read, and ten more, cannot be read.", ge=0, le=1
    )
    seed: Int = _setting(
        0, "The random seed for initial weights, data order, augmentation and class sampling.", ge=0, lt=2**31
    )


class AugmentationSettings(_Group):
    """Augmentation"""

    random_mirror: bool = _setting(
        True,
        "Flip half of the training images horizontally. Validation then adds the flipped image's embedding.",
    )
    random_crop: float = _setting(
        0.0,
        "The largest fraction of the width and of the height that is cropped off at random.",
        ge=0,
        le=0.9,
    )
    color_jitter: float = _setting(
        0.0, "The largest relative change in brightness, contrast and saturation.", ge=0, le=1
    )
    low_resolution: float = _setting(
        0.0, "The fraction of the images that are downscaled and upscaled again.", ge=0, le=1
    )
    rotation_jitter: float = _setting(0.0, "The largest random rotation, in degrees.", ge=0, le=180)
    scale_jitter: float = _setting(0.0, "The largest relative change in width and in height.", ge=0, le=0.9)
    shear_jitter: float = _setting(0.0, "The largest random shear, in degrees.", ge=0, le=60)
    shift_jitter: float = _setting(
        0.0, "The largest random shift, as a fraction of the image's side.", ge=0, le=0.5
    )
    elastic_jitter: float = _setting(
        0.0, "The largest elastic distortion, as a fraction of the image's shorter side.", ge=0, le=0.125
    )
    stroke_jitter: float = _setting(
        0.0, "The largest thickening or thinning of strokes, in pixels on each side.", ge=0, le=1
    )
    jitter_fill: Int | None = _setting(
        None,
        "The grey level that fills areas uncovered by a rotation or shift. If not set, the edge is repeated.",
        ge=0,
        le=255,
    )


class ValidationSettings(_Group):
    """Validation"""

    do_validation_while_train: bool = _setting(
        True, "Validate every `validation_interval_step` steps and at the last step."
    )
    validation_interval_step: Int = _setting(2000, "The number of steps between validations.", ge=1)
    val_targets: Names = _setting(
        ["lfw", "cfp_fp", "agedb_30"],
        "The validation sets, by name or by path. The name `generated` needs no files.",
    )
    holdout_share: float = _setting(
        0.0,
        "The fraction of the training images to hold out for validation. Whole classes are held out, at "
        "most 1,000.",
        ge=0,
        lt=1,
    )
    validate_first: bool | None = _setting(
        None,
        "Validate before the first step too. If not set, this is done when there are pretrained weights.",
    )
    best_metric: Score | None = _setting(
        None,
        "The score that chooses the best checkpoint, such as rank1 or tar@0.001. If not set, it is the set's "
        "main score, and the best checkpoint must not be clearly worse in any other.",
    )
    val_dir: Paths = _setting([], "The folder of the validation sets, if they are not in `data_dir`.")
    val_split: Names = _setting([], "The split of the validation sets to score, as `split` is for training.")
    fars: Shares = _setting(
        [],
        "The false-accept rates at which to report the true-accept rate. If not set, they depend on the "
        "kind of set.",
    )
    top_k: Counts = _setting([1, 5, 10], "The values of K for which to report rank-K accuracy.")


class OwnFunctionSettings(_Group):
    """Your own functions"""

    transform: Any = _choice(
        "Custom augmentation, called as function(image, rng) for each training image.", None, or_function=True
    )
    extra_loss: Any = _choice(
        "An additional loss term, called as function(embeddings, labels).", None, or_function=True
    )
    on_log: Any = _choice(
        "A logging callback, called as function(record) with each record of metrics.jsonl.",
        None,
        or_function=True,
    )


class OutputSettings(_Group):
    """Output and fault handling"""

    output: PathText | None = _setting(
        None,
        "The folder for checkpoints and logs. If not set, it is output/RECIPE, or output/run without a "
        "recipe.",
    )
    dry_run: bool = _setting(
        False,
        "Print the data's size, the schedule and the memory needed, then stop. Only the cache folder may be "
        "written to.",
    )
    ranks: Int | None = _setting(
        None, "With `dry_run`, plan a job of this many ranks, without starting them.", ge=1, le=65536
    )
    gpu_memory: float | None = _setting(
        None,
        "With `dry_run`, plan a job on GPUs with this many GiB each, on a machine that need have none.",
        gt=0,
        le=4096,
    )
    verbose: bool = _setting(False, "Print what each graph pass did. train.log always has this.")
    logdir: PathText | None = _setting(None, "The folder for VisualDL's logs, if not OUTPUT/visualdl.")
    log_interval_step: Int = _setting(10, "The number of steps between records in metrics.jsonl.", ge=1)
    save_interval_step: Int = _setting(
        2000, "The number of steps between periodic checkpoints. 0 turns them off.", ge=0
    )
    max_num_last_checkpoint: Int = _setting(
        3, "The number of recent checkpoints to keep, in addition to the best one.", ge=1
    )
    resume: bool = _setting(False, "Continue from the newest intact checkpoint in `output`, if there is one.")
    checkpoint_dir: PathText | None = _setting(
        None, "With `resume`, the run or checkpoint to continue from while `output` has no checkpoint."
    )
    max_skipped_steps: Int = _setting(
        30, "Stop after this many consecutive steps with a non-finite loss or gradient.", ge=1
    )
    stall_timeout: Int = _setting(
        600, "Stop a rank after this many seconds without progress. 0 turns the timeout off.", ge=0
    )


GROUPS: tuple[type[_Group], ...] = tuple(_Group.__subclasses__())
