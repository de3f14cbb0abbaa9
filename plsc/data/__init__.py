"""Training sets, verification pairs and the loader. Nothing here imports Paddle."""

from plsc.data.augmentation import Augmentation
from plsc.data.dataset import Dataset
from plsc.data.decoding import BrokenImage, decode_image, preprocess
from plsc.data.files import ImageFiles, find_images
from plsc.data.generated import GeneratedIdentities
from plsc.data.loader import Batch, Loader
from plsc.data.names import ClassNames
from plsc.data.opening import open_dataset
from plsc.data.pairs import PairSet, open_pairs
from plsc.data.sources import ImageSource
from plsc.data.workers import WorkerError

__all__ = [
    "Augmentation",
    "Batch",
    "BrokenImage",
    "ClassNames",
    "Dataset",
    "GeneratedIdentities",
    "ImageFiles",
    "ImageSource",
    "Loader",
    "PairSet",
    "WorkerError",
    "decode_image",
    "find_images",
    "open_dataset",
    "open_pairs",
    "preprocess",
]
