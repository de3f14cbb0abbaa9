"""Which of a dataset's classes the pretrained weights have met, by their names and by their images."""

from dataclasses import dataclass

import numpy as np

from plsc.checkpoint import Checkpoint
from plsc.checkpoint.manifest import Lineage
from plsc.convert import Foreign
from plsc.data import Dataset, GeneratedIdentities, hashing
from plsc.data.formats.generated import GENERATED

# A checkpoint keeps checksums of a few images of some classes.
_SAMPLED_CLASSES, _SAMPLED_IMAGES = 2000, 2
_MOST_IMAGES_READ = 50_000
# With this many sampled classes in both sets, and nearly all of them the same, so are the unsampled ones.
_ENOUGH_CLASSES, _NEARLY_ALL = 100, 0.99

_NO_IDS, _NO_CHECKSUMS = np.empty(0, np.int64), np.empty((0, 2), np.int64)


@dataclass(frozen=True)
class Inheritance:
    """The first four have an entry for each class of the dataset."""

    namesakes: np.ndarray  # The id of the pretrained class with the same label, or -1.
    is_same: np.ndarray  # That class is known to be this one.
    is_new: np.ndarray  # The weights, as far as they record it, have never been trained on this class.
    was_held_out: np.ndarray
    trained_names: np.ndarray
    checksums: np.ndarray

    @classmethod
    def of(cls, dataset: Dataset, source: Checkpoint | Foreign | None) -> "Inheritance":
        # Views that take no memory: the class count has not yet been checked against what fits.
        no, yes, namesakes = (np.broadcast_to(each, dataset.num_classes) for each in (False, True, -1))
        if source and source.num_classes:
            namesakes = dataset.class_names.positions_in(source.class_names())
        # Other trainers record only how many classes they had.
        if not isinstance(source, Checkpoint) or not source.settings:
            return cls(namesakes, no, yes, no, _NO_IDS, _NO_CHECKSUMS)
        lineage = source.lineage() or Lineage(_NO_IDS, _NO_IDS, _NO_CHECKSUMS)
        was_generated = source.manifest.data_fingerprint.startswith(GENERATED)
        if isinstance(dataset, GeneratedIdentities):
            is_same, is_seen = (namesakes >= 0) & was_generated, no
        else:
            is_same, is_seen = _by_images(dataset, namesakes, lineage.checksums)
            is_same |= dataset.fingerprint == source.manifest.data_fingerprint and not source.lineage()
        names = source.class_names()
        # Labels from 0 to n-1 are positions. They name the same classes only in sets that share an image.
        are_positions = isinstance(names.numbers(), range) and source.lineage() and not is_same.any()
        theirs = _NO_IDS if was_generated or are_positions else np.delete(names.hashes(), lineage.held_out)
        trained = np.union1d(theirs, lineage.earlier_names).astype(np.uint32)
        was_held_out = np.isin(namesakes, lineage.held_out)
        is_new = ~np.isin(dataset.class_names.hashes(), trained) & ~is_seen
        namesakes = np.where(was_held_out, -1, namesakes)  # Their centres were never trained.
        return cls(namesakes, is_same & (namesakes >= 0), is_new, was_held_out, trained, lineage.checksums)

    def lineage(self, trained: Dataset, more_names: np.ndarray) -> Lineage:
        """That of a run which starts from these weights. `more_names` are hashes of its classes' aliases."""
        held_out = np.asarray(trained.held_out.class_ids) if trained.held_out else _NO_IDS
        count = 0 if isinstance(trained, GeneratedIdentities) else min(trained.num_classes, _SAMPLED_CLASSES)
        sample = np.sort(hashing.shuffled(hashing.stream("lineage"), np.arange(count), trained.num_classes))
        earlier = np.unique(self.checksums[:, 1])
        checksums = [
            trained.checksums(sample, _SAMPLED_IMAGES),
            np.stack([np.full_like(earlier, -1), earlier], 1),
        ]
        return Lineage(
            held_out, np.union1d(self.trained_names, more_names).astype(np.uint32), np.concatenate(checksums)
        )


def _by_images(dataset: Dataset, namesakes: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The classes that share an image with their namesake, and those with any image that was trained on."""
    is_same, is_seen = np.zeros((2, dataset.num_classes), bool)
    comparable = np.flatnonzero((namesakes >= 0) & np.isin(namesakes, theirs[:, 0]))
    if len(dataset) <= _MOST_IMAGES_READ and len(theirs):
        ours = dataset.checksums(np.arange(dataset.num_classes), len(dataset))
    else:
        ours = dataset.checksums(comparable, _MOST_IMAGES_READ // max(len(comparable), 1))
    known = set(map(tuple, theirs.tolist()))
    is_same[[own for own, checksum in ours.tolist() if (namesakes[own], checksum) in known]] = True
    is_same &= namesakes >= 0
    is_seen[ours[np.isin(ours[:, 1], theirs[:, 1]), 0]] = True
    if len(comparable) >= _ENOUGH_CLASSES and is_same[comparable].mean() >= _NEARLY_ALL:
        is_same |= (namesakes >= 0) & ~np.isin(namesakes, theirs[:, 0])
    return is_same, is_seen
