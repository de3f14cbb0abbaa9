"""Generated files for the timings. Each is made on first use, and kept in the cache folder."""

import io
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Callable
from functools import wraps
from pathlib import Path

import cv2
import numpy as np
import simplejpeg
from filelock import FileLock

from plsc.cache import cache_folder

IMAGES_PER_CLASS = 10
PHOTO_SIDE = 250
# For each block of a MobileFaceNet: the channels inside it, those of its output, and its stride.
_BLOCKS = [
    (128, 64, 2),
    *[(128, 64, 1)] * 4,
    (256, 128, 2),
    *[(256, 128, 1)] * 6,
    (512, 128, 2),
    *[(256, 128, 1)] * 2,
]


def made_once(write: Callable[..., None]) -> Callable[..., Path]:
    """Turn a function that fills a folder into one that returns the filled folder."""

    @wraps(write)
    def find(*arguments: object) -> Path:
        name = "-".join(map(str, [write.__name__, *arguments]))
        folder = cache_folder().absolute() / "benchmarks" / name
        folder.parent.mkdir(parents=True, exist_ok=True)
        done = folder.with_name(f"{name}.done")
        with FileLock(folder.with_name(f"{name}.lock")):
            if not (done.exists() and folder.exists()):
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                write(folder, *arguments)
                done.touch()
        return folder

    return find


def python(*arguments: object) -> None:
    """Run another interpreter, whose errors go to this one's."""
    done = subprocess.run([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    if done.returncode:
        sys.exit(done.returncode)


def command(*arguments: object) -> None:
    python("-m", "plsc", *arguments)


def jpegs(count: int, side: int) -> list[bytes]:
    """Blotches with some noise. Every `IMAGES_PER_CLASS` in a row are alike."""
    random = np.random.default_rng(0)
    encoded = []
    for number in range(count):
        if number % IMAGES_PER_CLASS == 0:
            blotches = random.uniform(0, 255, (6, 6, 3))
        coarse = cv2.resize(blotches, (24, 24)) + random.normal(0, 20, (24, 24, 3))
        pixels = cv2.resize(coarse.clip(0, 255).astype(np.uint8), (side, side))
        encoded.append(simplejpeg.encode_jpeg(pixels, 90, colorsubsampling="420"))
    return encoded


def embeddings(count: int, size: int = 512) -> np.ndarray:
    """Rows of length 1. Every `IMAGES_PER_CLASS` in a row are alike."""
    random = np.random.default_rng(count)
    classes = count // IMAGES_PER_CLASS
    rows = random.standard_normal((classes, IMAGES_PER_CLASS, size), np.float32)
    rows += 0.5 * random.standard_normal((classes, 1, size), np.float32)
    rows /= np.sqrt(np.einsum("ijk,ijk->ij", rows, rows))[..., None]
    return rows.reshape(count, size)


@made_once
def photos(folder: Path, count: int) -> None:
    """A folder for each class."""
    for number, encoded in enumerate(jpegs(count, PHOTO_SIDE)):
        person = folder / f"person{number // IMAGES_PER_CLASS:05d}"
        person.mkdir(exist_ok=True)
        (person / f"{number}.jpg").write_bytes(encoded)


@made_once
def faces(folder: Path, count: int, layout: str) -> None:
    """JPEGs of 112 pixels, in "RecordIO", "tar", "parquet" or "parquet, one row group"."""
    from plsc.data.formats import recordio

    images = jpegs(count, 112)
    labels = [number // IMAGES_PER_CLASS for number in range(count)]
    if layout == "RecordIO":
        with open(folder / "train.rec", "wb") as records:
            for key, (label, image) in enumerate(zip(labels, images, strict=True)):
                records.write(recordio.frame(recordio.image_payload(key, label, image)))
    elif layout == "tar":
        with tarfile.open(folder / "0.tar", "w") as archive:
            for key, (label, image) in enumerate(zip(labels, images, strict=True)):
                for ending, content in (("cls", str(label).encode()), ("jpg", image)):
                    entry = tarfile.TarInfo(f"{key}.{ending}")
                    entry.size = len(content)
                    archive.addfile(entry, io.BytesIO(content))
    else:
        import pyarrow.parquet

        table = pyarrow.table({"image": [{"bytes": image} for image in images], "label": labels})
        group = 100 if layout == "parquet" else count
        pyarrow.parquet.write_table(table, folder / "0.parquet", row_group_size=group)


@made_once
def listed(folder: Path, count: int, layout: str) -> None:
    """A "RecordIO" set or a "label list" that can be opened, but has no real images."""
    from plsc.data.formats import recordio

    if layout == "RecordIO":
        with open(folder / "train.rec", "wb") as records, open(folder / "train.idx", "w") as index:
            for key in range(count):
                index.write(f"{key}\t{records.tell()}\n")
                records.write(recordio.frame(recordio.image_payload(key, key // IMAGES_PER_CLASS, b"none")))
    else:
        (folder / "images").mkdir()
        (folder / "images/00000000.jpg").touch()
        lines = (f"images/{key:08d}.jpg\t{key // IMAGES_PER_CLASS}\n" for key in range(count))
        (folder / "label.txt").write_text("".join(lines))


@made_once
def rendered(folder: Path, classes: int, side: int, cells: int) -> None:
    """The layout of `plsc dataset words`, with four images a class and random dots for glyphs."""
    from plsc.data.formats.rendered import RenderedText

    random = np.random.default_rng(0)
    glyphs = np.where(random.random((10_000, side, side)) < 0.3, 255, 0).astype(np.uint8)
    images = random.integers(len(glyphs), size=(4 * classes, cells), dtype=np.int32)
    labels = np.array([b"%08d" % number for number in range(classes)])
    RenderedText(glyphs, images, labels, 4 * np.arange(1, classes + 1)).save(folder, [])


@made_once
def checkpoint(folder: Path, backbone: str, image_size: int) -> None:
    """One step from random weights."""
    network = [f"--backbone={backbone}", f"--image_size={image_size}", "--random_mirror=False"]
    length = ["--train_num=1", "--warmup_num=0", "--batch_size=8", "--do_validation_while_train=False"]
    command("train", "--config_file=quickstart", *network, *length, "--output", folder)


@made_once
def exported(folder: Path, backbone: str, image_size: int, kind: str) -> None:
    source = checkpoint(backbone, image_size)
    command("export", "--checkpoint_dir", source, "--export_type", kind, "--output_dir", folder)


def onnx_file(backbone: str, image_size: int) -> Path:
    return exported(backbone, image_size, "onnx") / f"{backbone}.onnx"


@made_once
def foreign_onnx(folder: Path) -> None:
    """model.onnx is a MobileFaceNet with ReLU6 and merged batch norms, which the trainer must translate."""
    import onnx.parser

    random = np.random.default_rng(0)
    lines: list[str] = []
    tensors = {"zero": np.float32(0), "six": np.float32(6)}

    def conv(x: str, inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> str:
        y = f"conv{len(lines)}"
        shape = (outputs, inputs // groups, kernel, kernel)
        tensors[f"{y}_w"] = np.float32(random.normal(0, np.prod(shape[1:]) ** -0.5, shape))
        tensors[f"{y}_b"] = np.float32(random.normal(0, 0.1, outputs))
        window = f"strides = {[stride] * 2}, pads = {[int(kernel == 3)] * 4}, group = {groups}"
        lines.append(f"{y} = Conv <{window}> ({x}, {y}_w, {y}_b)")
        return y

    def apply(op: str, *operands: str) -> str:
        y = f"value{len(lines)}"
        lines.append(f"{y} = {op} ({', '.join(operands)})")
        return y

    def relu6(x: str) -> str:
        return apply("Clip", x, "zero", "six")

    channels = 64
    x = relu6(conv("image", 3, channels, 3, stride=2))
    x = relu6(conv(x, channels, channels, 3, groups=channels))
    for inner, outputs, stride in _BLOCKS:
        y = relu6(conv(x, channels, inner, 1))
        y = relu6(conv(y, inner, inner, 3, stride, groups=inner))
        y = conv(y, inner, outputs, 1)
        x = apply("Add", x, y) if stride == 1 else y
        channels = outputs
    x = relu6(conv(x, channels, 512, 1))
    x = conv(conv(x, 512, 512, 7, groups=512), 512, 128, 1)
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 13]>'
        "net (float[N, 3, 112, 112] image) => (float[N, 128] embedding)"
        f"{{ {' '.join(lines)} embedding = Flatten ({x}) }}"
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(each, name) for name, each in tensors.items())
    onnx.helper.set_model_props(model, {"input_mean": "127.5", "input_std": "127.5", "channel_order": "RGB"})
    onnx.save(model, folder / "model.onnx")


def foreign_file() -> Path:
    return foreign_onnx() / "model.onnx"


@made_once
def translated(folder: Path) -> None:
    command("convert", foreign_file(), "--output_dir", folder)


@made_once
def gallery(folder: Path, count: int) -> None:
    """gallery.npz has so many rows for the SmallNet of `onnx_file`."""
    file = folder / "gallery.npz"
    command(
        "gallery", "add", "--model", onnx_file("SmallNet", 32), "--gallery", file, "--image_path", photos(20)
    )
    names = [f"person{row // IMAGES_PER_CLASS:06d}" for row in range(count)]
    paths = [f"people/{name}/{row}.jpg" for row, name in enumerate(names)]
    np.savez(
        file, **{**np.load(file), "identities": names, "paths": paths, "embeddings": embeddings(count, 128)}
    )


def gallery_file(count: int) -> Path:
    return gallery(count) / "gallery.npz"
