"""A recipe with GlyphNet, trained in PyTorch: `python peer.py HEAD [flags of plsc train]`.

It takes the trainer's batches, schedule, loss and initial distributions. HEAD is one of:

dense      indexes a full parameter and steps SGD over all of it, as arcface_torch does
rows       gathers the sampled rows, updates them and scatters them back
compiled   the same, with torch.compile on the backbone, the loss and the update

It writes metrics.jsonl and, as step-N.npz, the backbone's weights under the trainer's names.
"""

import json
import sys
import time

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from plsc.checkpoint.manifest import Progress
from plsc.commands.train import read_layers
from plsc.data import Augmentation, Dataset, Loader, open_dataset
from plsc.data.loading.order import Visits
from plsc.settings import Settings
from plsc.settings.values import sides
from plsc.timing.peers import draw
from plsc.training.schedule import Schedule


def glyph_net(settings: Settings) -> nn.Module:
    def stage(inputs: int, outputs: int, kernel: int, stride: int, *last: nn.Module) -> nn.Module:
        conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        nn.init.kaiming_normal_(conv.weight)
        pair = nn.Sequential()
        pair.conv, pair.norm = conv, nn.BatchNorm2d(outputs)
        return nn.Sequential(pair, nn.ReLU(inplace=True), *last)

    (height, width), pool, net = sides(settings.image_size), nn.MaxPool2d(2, ceil_mode=True), nn.Sequential()
    net.body = nn.Sequential(stage(3, 32, 5, 2), stage(32, 64, 3, 1, pool), stage(64, 128, 3, 1, pool))
    net.flatten = nn.Flatten()
    net.linear = nn.Linear(128 * (height // 8) * (width // 8), settings.embedding_size, bias=False)
    net.norm = nn.BatchNorm1d(settings.embedding_size)
    nn.init.xavier_uniform_(net.linear.weight)
    return net.to(memory_format=torch.channels_last)


def network_input(pixels: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 127.5 - 1


def initial_centers(settings: Settings, net: nn.Module, data: Dataset) -> torch.Tensor:
    centers = torch.empty(data.num_classes, settings.embedding_size)
    if settings.center_init == "random":
        return centers.uniform_(-0.0173, 0.0173)
    indices = data.some_images_of(np.arange(data.num_classes), 10)
    centers.zero_()
    with torch.no_grad():
        for part in np.array_split(indices, len(indices) // settings.batch_size + 1):
            embeddings = net.eval()(network_input(data.images.load(part, settings.image_size)))
            centers.index_add_(0, torch.from_numpy(data.labels_of(part)), functional.normalize(embeddings))
    net.train()
    return functional.normalize(centers)


def save(net: nn.Module, file: str) -> None:
    weights = {
        name.replace("running_mean", "_mean").replace("running_var", "_variance"): value.numpy()
        for name, value in net.state_dict().items()
        if value.ndim
    }
    np.savez(file, **weights | {"linear.weight": weights["linear.weight"].T})


def train(head: str, settings: Settings) -> None:
    torch.manual_seed(settings.seed)
    data, net, decay = open_dataset(settings.data_dir), glyph_net(settings), settings.weight_decay
    schedule, sample = (
        Schedule(settings, 1, len(data), Progress()),
        int(settings.sample_ratio * data.num_classes),
    )
    centers = initial_centers(settings, net, data)
    momentum = settings.momentum if settings.center_momentum is None else settings.center_momentum
    optimizer = torch.optim.SGD(net.parameters(), 0, settings.momentum, weight_decay=decay)
    if head == "dense":
        optimizer.add_param_group({"params": [centers.requires_grad_()], "momentum": momentum})
    velocity = torch.zeros_like(centers) if momentum and head != "dense" else None

    def loss_of(features: torch.Tensor, rows: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        cosines = functional.linear(functional.normalize(features), functional.normalize(rows))
        cosines[torch.arange(len(target)), target] -= settings.margin3
        return functional.cross_entropy(cosines * settings.scale, target)

    def update(index: torch.Tensor, rows: torch.Tensor, gradient: torch.Tensor, lr: torch.Tensor) -> None:
        move = gradient + decay * rows
        if velocity is not None:
            velocity[index] = move = move + momentum * velocity[index]
        centers[index] = rows - lr * move

    parts = (net, loss_of, update)
    embed, loss_of, update = map(torch.compile, parts) if head == "compiled" else parts
    loader = Loader(
        data,
        settings.batch_size,
        seed=settings.seed,
        image_size=settings.image_size,
        augmentation=Augmentation.of(settings),
        num_workers=settings.num_workers,
        order=Visits(settings.images_per_visit, settings.batch_size),
    )
    settings.output_folder.mkdir(parents=True)
    with loader, open(settings.output_folder / "metrics.jsonl", "w", buffering=1) as log:
        for step, batch in zip(range(1, schedule.last_step + 1), loader.batches(raw=True), strict=False):
            rate = schedule.rate(step - 1)
            for group, scale in zip(optimizer.param_groups, (1, settings.center_lr_scale), strict=False):
                group["lr"] = rate * scale
            index, target = draw(data.num_classes, torch.from_numpy(batch.labels), sample)
            rows = centers[index] if head == "dense" else centers[index].requires_grad_()
            optimizer.zero_grad()
            loss = loss_of(embed(network_input(batch.images)), rows, target)
            loss.backward()
            optimizer.step()
            if head != "dense":
                update(index, rows.detach(), rows.grad, torch.tensor(rate * settings.center_lr_scale))
            if step % settings.log_interval_step == 0:
                print(json.dumps({"step": step, "loss": loss.item(), "time": time.time()}), file=log)
            if step % (settings.save_interval_step or schedule.last_step) == 0 or step == schedule.last_step:
                save(net, f"{settings.output_folder}/step-{step:08d}.npz")


if __name__ == "__main__":
    train(sys.argv[1], read_layers(sys.argv[2:]).settings)
