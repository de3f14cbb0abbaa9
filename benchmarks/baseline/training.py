"""A recipe trained in PyTorch, with the trainer's own batches, augmentation, schedule and loss.

python -m benchmarks.baseline.training FORM --pretrained RUN [other flags of plsc train]

The command starts from the GlyphNet and the centres of RUN, and saves the weights as step-N.npz.
"""

import sys
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.baseline.head import DenseHead, HeadSettings, SampledHead, optimizer_of
from benchmarks.baseline.networks import GlyphNet
from plsc.checkpoint import open_checkpoint
from plsc.checkpoint.manifest import Progress
from plsc.commands.train import read_layers
from plsc.data import Augmentation, Loader, open_dataset
from plsc.data.loading.order import Visits
from plsc.settings import Settings
from plsc.settings.values import sides
from plsc.training.schedule import Schedule

# What the trainer calls PyTorch's running statistics.
_STATISTICS = {"running_mean": "_mean", "running_var": "_variance"}


def steps(settings: Settings, form: str, network: nn.Module, centers: Tensor) -> Iterator[Tensor]:
    """Train to the schedule's end, and yield each step's loss.

    The `form` is "dense", for arcface_torch's head, or "compiled", for the head on the sampled rows and
    `torch.compile` on the network. Both have channels-last images and a fused optimizer for the network.
    """
    data = open_dataset(settings.data_dir)
    schedule = Schedule(settings, 1, len(data), Progress())
    if settings.scale is None:
        raise ValueError("the baseline knows no named loss: set scale, and margin2 or margin3")
    shared = HeadSettings(
        sample_ratio=settings.sample_ratio,
        angle_margin=settings.margin2 or 0,
        cosine_margin=settings.margin3 or 0,
        scale=settings.scale,
        optimizer=settings.optimizer,
        momentum=settings.momentum,
        weight_decay=settings.weight_decay,
    )
    own = shared if settings.center_momentum is None else replace(shared, momentum=settings.center_momentum)
    head = SampledHead(centers, own) if form == "compiled" else DenseHead(centers, own)
    network.to(memory_format=torch.channels_last).train()
    optimizer = optimizer_of(list(network.parameters()), shared, fused=True)
    embed = torch.compile(network) if form == "compiled" else network
    loader = Loader(
        data,
        settings.batch_size,
        seed=settings.seed,
        image_size=settings.image_size,
        augmentation=Augmentation.of(settings),
        num_workers=settings.num_workers,
        order=Visits(settings.images_per_visit, settings.batch_size),
    )
    with loader:
        for step, batch in zip(range(schedule.last_step), loader.batches(raw=True), strict=False):
            optimizer.param_groups[0]["lr"] = schedule.rate(step)
            head.set_rate(schedule.rate(step) * settings.center_lr_scale)
            images = torch.from_numpy(batch.images).permute(0, 3, 1, 2) / 127.5 - 1
            optimizer.zero_grad()
            loss = head.step(embed(images), torch.from_numpy(batch.labels))
            optimizer.step()
            yield loss


def starting_point(settings: Settings) -> tuple[nn.Module, Tensor]:
    """The GlyphNet and the centres of the checkpoint `pretrained`."""
    checkpoint = open_checkpoint(settings.pretrained)
    network = GlyphNet(settings.embedding_size, *sides(settings.image_size))
    weights = checkpoint.backbone_weights()
    for name, values in weights_of(network).items():
        values[...] = weights[name]
    return network, torch.from_numpy(checkpoint.centers()[:, 0].copy())


def weights_of(network: nn.Module) -> dict[str, np.ndarray]:
    """Views of a GlyphNet's tensors, under the trainer's names and in its layout."""
    weights = {}
    for name, tensor in network.state_dict().items():
        layer, _, kind = name.rpartition(".")
        if kind != "num_batches_tracked":
            weights[f"{layer}.{_STATISTICS.get(kind, kind)}"] = tensor.numpy()
    weights["linear.weight"] = weights["linear.weight"].T
    return weights


def main(form: str, *flags: str) -> None:
    settings = read_layers(flags).settings
    torch.manual_seed(settings.seed)
    network, centers = starting_point(settings)
    settings.output_folder.mkdir(parents=True)

    def save(step: int) -> None:
        np.savez(settings.output_folder / f"step-{step:08d}.npz", **weights_of(network))

    for step, _ in enumerate(steps(settings, form, network, centers), 1):
        if settings.save_interval_step and step % settings.save_interval_step == 0:
            save(step)
    save(step)


if __name__ == "__main__":
    main(*sys.argv[1:])
