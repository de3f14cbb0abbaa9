"""Whole commands, from the interpreter's start to its exit."""

from collections.abc import Iterator
from functools import partial

from benchmarks import inputs
from benchmarks.harness import Case, Contender, floor, ours
from plsc.timing.clock import seconds_of


def running(*words: object) -> float:
    """A word that is a function stands for the input that it makes."""
    made = [word() if callable(word) else word for word in words]
    return seconds_of(lambda: inputs.python(*made))


def command(*words: object) -> Contender:
    return ours(running, "-m", "plsc", *words)


def script(name: str, *words: object) -> Contender:
    return floor(name, running, "-m", "benchmarks.baseline.scripts", *words)


def cases() -> Iterator[Case]:
    model = partial(inputs.onnx_file, "SmallNet", 32)
    for count, rows in ((100, 1000), (3000, 500_000)):
        photos = partial(inputs.photos, count)
        decoding = script("Decoding", "decode", photos)
        packing = script("Decoding and copying", "pack", photos, "packed")
        embedding = script("Embedding", "inference", model, photos, "out.npy")
        comparing = script("Embedding and the products", "compare", model, photos)
        contenders = {
            "dataset inspect": [command("dataset", "inspect", photos), decoding],
            "dataset pack": [command("dataset", "pack", photos, "--output_dir=packed"), packing],
            "dataset duplicates": [
                command("dataset", "duplicates", photos, "--model", model, "--output=pairs.csv"),
                embedding,
            ],
            "inference": [
                command("inference", "--model", model, "--image_path", photos, "--output=out.npz"),
                embedding,
            ],
            "gallery add": [
                command("gallery", "add", "--model", model, "--image_path", photos, "--gallery=out.npz"),
                embedding,
            ],
            "validation": [command("validation", "--model", model, "--val_targets", photos), comparing],
        }
        for name, pair in contenders.items():
            yield Case(f"`plsc {name}`, {count:,} photos", pair)
        queries = partial(inputs.photos, 100)
        gallery = partial(inputs.gallery_file, rows)
        search = command(
            "search", "--model", model, "--image_path", queries, "--gallery", gallery, "--output=out.csv"
        )
        nearest = script("Embedding and the nearest row", "search", model, queries, gallery)
        yield Case(f"`plsc search`, 100 photos in {rows:,} rows", [search, nearest])

    importing = floor("Importing Paddle", running, "-c", "import paddle")
    for backbone, side in (("SmallNet", 32), ("FresResNet50", 112)):
        run = partial(inputs.checkpoint, backbone, side)
        network = [f"--backbone={backbone}", f"--image_size={side}", "--batch_size=2"]
        length = ["--train_num=1", "--warmup_num=0", "--do_validation_while_train=False"]
        train = command("train", "--config_file=quickstart", *network, *length)
        yield Case(f"`plsc train` for one step, {backbone}", [train, importing])
        export = command("export", "--checkpoint_dir", run, "--export_type=onnx", "--output_dir=model")
        yield Case(f"`plsc export` to ONNX, {backbone}", [export, importing])
        convert = command("convert", partial(inputs.onnx_file, backbone, side), "--output_dir=run")
        yield Case(f"`plsc convert` from ONNX, {backbone}", [convert, importing])
