"""Fine-tuning in plain PyTorch, for a given number of seconds: the script that the recipe has to beat.

python -m benchmarks.tuning.peer MODEL TRAINING_SET WEIGHTS.pt --seconds 40

It trains with a batch norm behind the features, CosFace, AdamW and a cosine schedule. Its rates were
chosen on the `dev_train` and `dev` parts of the sets. It needs timm, torchvision and transformers.
"""

import argparse
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torchvision import datasets, transforms

from benchmarks.baseline.published import load_network

BATCH_SIZE = 16
MARGIN = 0.3
SCALE = 32
CENTER_RATE = 1e-2
WEIGHT_DECAY = 0.05
WARMUP_SHARE = 0.1
GRADIENT_CLIP = 5


@dataclass(frozen=True)
class Start:
    """A pretrained model, its input, and the learning rate that is best for it."""

    pretrained: str
    image_size: int
    crop_share: float
    rate: float


MODELS = {
    "resnet18": Start("hf:timm/resnet18.a1_in1k", image_size=64, crop_share=0.95, rate=1e-3),
    "dinov2": Start("hf:facebook/dinov2-small", image_size=56, crop_share=0.875, rate=3e-5),
    "face": Start("paddlex_mobilefacenet.onnx", image_size=112, crop_share=1, rate=2e-4),
}


def read_images(folder: Path, start: Start) -> list[tuple[Image.Image, int]]:
    """Framed as the model's publisher frames them. Face crops are stretched."""
    size = start.image_size
    resized = (size, size) if start.crop_share == 1 else int(size / start.crop_share)
    resize = transforms.Resize(resized, transforms.InterpolationMode.BICUBIC)
    return list(datasets.ImageFolder(folder, transforms.Compose([resize, transforms.CenterCrop(size)])))


def batches(items: list[tuple[Image.Image, int]], mirror: bool) -> Iterator[tuple[Tensor, Tensor]]:
    size = items[0][0].width
    augment = transforms.Compose(
        [
            transforms.RandomHorizontalFlip(0.5 if mirror else 0),
            # The padding keeps black corners out of a turned image.
            transforms.Pad(size // 4, padding_mode="edge"),
            transforms.RandomAffine(
                degrees=10,
                translate=(0.05, 0.05),
                scale=(0.9, 1.2),
                shear=(-10, 10, -10, 10),
                interpolation=transforms.InterpolationMode.BILINEAR,
            ),
            transforms.CenterCrop(size),
            transforms.ColorJitter(brightness=0.2, contrast=0.2, saturation=0.2),
            transforms.ToTensor(),
            transforms.Normalize(mean=0.5, std=0.5),
        ]
    )
    while True:
        order = torch.randperm(len(items)).tolist()
        for at in range(0, len(items) - BATCH_SIZE + 1, BATCH_SIZE):
            chosen = [items[index] for index in order[at : at + BATCH_SIZE]]
            images = torch.stack([augment(image) for image, _ in chosen])
            labels = torch.tensor([label for _, label in chosen])
            yield images.contiguous(memory_format=torch.channels_last), labels


@torch.no_grad()
def features_of(backbone: nn.Module, items: list[tuple[Image.Image, int]]) -> Tensor:
    images = torch.stack([2 * transforms.functional.to_tensor(image) - 1 for image, _ in items])
    return torch.cat([backbone(batch) for batch in images.split(BATCH_SIZE)])


def rate_share(progress: float) -> float:
    if progress < WARMUP_SHARE:
        return progress / WARMUP_SHARE
    return (1 + math.cos(math.pi * (progress - WARMUP_SHARE) / (1 - WARMUP_SHARE))) / 2


def tune(
    start: Start, folder: Path, seconds: float, seed: int, mirror: bool = True, with_neck: bool = True
) -> nn.Module:
    """The tuned network, in evaluation mode. Loading the model and the images counts towards `seconds`."""
    deadline = time.monotonic() + seconds
    torch.manual_seed(seed)
    items = read_images(folder, start)
    if len(items) < BATCH_SIZE:
        raise ValueError(f"{folder} has fewer images than one batch of {BATCH_SIZE}")
    # The backbone stays in evaluation mode. Its norms' stored statistics score better than a small batch's.
    backbone = load_network(start.pretrained).to(memory_format=torch.channels_last).eval()
    features = features_of(backbone, items)
    neck = nn.BatchNorm1d(features.shape[1]) if with_neck else nn.Identity()
    network = nn.Sequential(backbone, neck)

    members = functional.one_hot(torch.tensor([label for _, label in items])).float()
    class_sums = members.T @ functional.normalize(neck(features).detach())
    centers = nn.Parameter(functional.normalize(class_sums))
    matrices = [each for each in network.parameters() if each.ndim > 1]
    vectors = [each for each in network.parameters() if each.ndim <= 1]
    groups = [
        {"params": matrices, "peak": start.rate, "weight_decay": WEIGHT_DECAY},
        {"params": vectors, "peak": start.rate, "weight_decay": 0},
        {"params": [centers], "peak": CENTER_RATE, "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, fused=True)

    began = time.monotonic()
    for images, labels in batches(items, mirror):
        now = time.monotonic()
        if now >= deadline:
            break
        for group in optimizer.param_groups:
            group["lr"] = group["peak"] * rate_share((now - began) / (deadline - began))
        cosines = functional.normalize(network(images)) @ functional.normalize(centers).T
        margins = MARGIN * functional.one_hot(labels, len(centers))
        loss = functional.cross_entropy(SCALE * (cosines - margins), labels)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), GRADIENT_CLIP)
        optimizer.step()
    return network.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("training", type=Path, help="a folder with a folder of images for each class")
    parser.add_argument("output", type=Path, help="the file for the state dict")
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no_mirror", action="store_true", help="do not flip images, as for characters")
    given = parser.parse_args()
    network = tune(MODELS[given.model], given.training, given.seconds, given.seed, not given.no_mirror)
    torch.save(network.state_dict(), given.output)


if __name__ == "__main__":
    main()
