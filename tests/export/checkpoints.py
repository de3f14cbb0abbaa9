from plsc.checkpoint.manifest import Description, Progress, StandardInput
from plsc.checkpoint.saving import save_checkpoint
from tests.backbones.weights import random_weights


def write_checkpoint(run, architecture, mirror=False):
    """A checkpoint of a backbone with random weights; returns them."""
    weights = random_weights(architecture)
    description = Description(
        architecture=architecture, preprocessing=StandardInput(mirror=mirror), progress=Progress(step=3)
    )
    save_checkpoint(run, description, weights)
    return weights
