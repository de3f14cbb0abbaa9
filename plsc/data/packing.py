"""Write a training set as InsightFace's RecordIO, and a pair set as its .bin.

Images are copied as they are and in the order they were opened in, so the result trains and scores
exactly as its source does.
"""

import pickle
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import numpy as np

from plsc.data.dataset import StoredDataset
from plsc.data.formats import recordio
from plsc.data.formats.record_set import CAMERAS_SUFFIX, NAMES_SUFFIX
from plsc.data.images.decoding import BrokenImage
from plsc.data.loading.batches import BrokenTally
from plsc.data.pairs import FOLDS, PairSet
from plsc.drafts import draft_folder
from plsc.errors import UserError
from plsc.progress import progress

_NAMES_FILE = f"train{NAMES_SUFFIX}"
_CAMERAS_FILE = f"train{CAMERAS_SUFFIX}"


def pack_dataset(dataset: StoredDataset, output_dir: Path, max_broken_share: float) -> int:
    """Write train.rec, train.idx and property without the broken images, and return the image count."""
    if dataset.class_ids[-1] > recordio.MAX_EXACT_LABEL:
        raise UserError(
            f"{dataset.num_classes:,} classes are too many for RecordIO, whose float32 labels end at "
            f"{recordio.MAX_EXACT_LABEL:,}; pack the set in parts and give them all as data_dir"
        )
    if dataset.roles is not None:
        raise UserError("RecordIO cannot tell queries from a gallery; pack each by itself, with --split")
    broken = BrokenTally(len(dataset), max_broken_share)
    sizes: Counter[tuple[int, ...]] = Counter()
    with _publishing(output_dir, ("property", _NAMES_FILE, _CAMERAS_FILE, "train.idx", "train.rec")) as draft:
        with open(draft / "train.rec", "wb") as rec, open(draft / "train.idx", "w") as idx:
            for key, payload in _records(dataset, broken, sizes):
                idx.write(f"{key}\t{rec.tell()}\n")
                rec.write(recordio.frame(payload))
        if not sizes:
            raise UserError("every image is broken, so there is nothing to pack")
        height, width, _ = sizes.most_common(1)[0][0]
        (draft / "property").write_text(f"{dataset.num_classes},{height},{width}\n")
        has_gaps = broken.indices or len(dataset.class_ids) < dataset.num_classes
        if has_gaps or not isinstance(dataset.class_names.numbers(), range):
            dataset.class_names.save(draft / _NAMES_FILE)
        if dataset.cameras is not None:
            np.savetxt(draft / _CAMERAS_FILE, np.delete(dataset.cameras, list(broken.indices)), "%d")
    return sizes.total()


def pack_pairs(pair_set: PairSet, output_dir: Path) -> Path:
    name = f"{pair_set.name}.bin"
    images = pair_set.images
    if pair_set.folds != FOLDS:
        raise UserError(
            f"the list has {pair_set.folds} folds, but a .bin is always scored in {FOLDS}; use the list"
        )
    with _publishing(output_dir, (name,)) as draft:
        encoded = [images.read_checked(at)[0] for at in progress(range(len(images)), "Packing", "images")]
        content = ([encoded[index] for index in pair_set.pairs.ravel()], pair_set.same.tolist())
        with open(draft / name, "wb") as file:
            pickle.dump(content, file, protocol=4)
    return output_dir / name


def _records(
    dataset: StoredDataset, broken: BrokenTally, sizes: Counter[tuple[int, ...]]
) -> Iterator[tuple[int, bytes]]:
    """Images from key 1, then a record of key bounds for each class, then the header at key 0."""
    key = 1
    start = 0
    bounds = np.ones(len(dataset.class_ends) + 1, np.int64)
    with progress(None, "Packing", "images", len(dataset)) as bar:
        for row, (label, end) in enumerate(zip(dataset.class_ids, dataset.class_ends, strict=True)):
            for index in range(start, end):
                bar.update()
                try:
                    image, shape = dataset.images.read_checked(index)
                except BrokenImage as error:
                    # Damage comes in runs, so it is measured against the whole set and not the part read.
                    broken.add(len(dataset), {index: str(error)})
                    continue
                sizes[shape] += 1
                yield key, recordio.image_payload(key, int(label), image)
                key += 1
            bounds[row + 1] = key
            start = end
    first_identity = key
    for first, end in pairwise(np.unique(bounds)):
        yield key, recordio.metadata_payload(key, (int(first), int(end)))
        key += 1
    yield 0, recordio.metadata_payload(0, (first_identity, key))


@contextmanager
def _publishing(output_dir: Path, names: Sequence[str]) -> Iterator[Path]:
    """A folder to write `names` in. They move to `output_dir`, in that order, only if all goes well."""
    try:
        for name in reversed(names):
            if (output_dir / name).exists():
                raise UserError(f"{output_dir / name} exists already; remove it or choose another output_dir")
        with draft_folder(output_dir) as draft:
            yield draft
            for name in names:
                if (draft / name).exists():
                    (draft / name).rename(output_dir / name)
    except OSError as error:
        raise UserError(f"cannot write to output_dir {output_dir}: {error.strerror}") from None
