"""Which of a backbone's layers stay as they are."""

import re

from passes.ir import Value
from plsc.backbones.network import Network
from plsc.backbones.registry import PROJECTION
from plsc.errors import UserError
from plsc.settings.groups import BackboneSettings

_SHARE = re.compile(r"(100|\d?\d)\s*%")


def freeze(network: Network, settings: BackboneSettings) -> None:
    """A frozen layer's parameters get no gradient, and its batch norm uses its running statistics."""
    tensors = network.tensors()
    layers = {key: key.rpartition(".")[0] or key for key in tensors}
    # A projection starts from random weights.
    always_trained = {PROJECTION} if network.architecture.adaptable else set()
    frozen: set[str] = set()
    if settings.freeze_backbone:
        frozen = {layers[key] for key in layers.keys() - always_trained}
    if settings.freeze_batch_norm:
        norms = {layers[key] for key in tensors if key.endswith("._variance")}
        if not norms:
            raise UserError(
                f"freeze_batch_norm is set, but backbone {network.architecture.backbone} has no batch norm"
            )
        frozen |= norms
    for wanted in settings.freeze_layers:
        frozen |= _matching(wanted, list(dict.fromkeys(layers.values())))
    still: dict[str, Value] = {value.name: value for key, value in tensors.items() if layers[key] in frozen}
    for value in still.values():
        value.trainable = False
        value.stop_gradient = True
    if settings.freeze_backbone:
        network.eval()
    for layer in network.layers:
        own = [each.name for each in layer.parameters(include_sublayers=False)]
        if own and not layer.sublayers() and still.keys() >= set(own):
            layer.eval()


def _matching(wanted: str, layers: list[str]) -> set[str]:
    if share := _SHARE.fullmatch(wanted):
        return set(layers[: len(layers) * int(share[1]) // 100])
    if found := {layer for layer in layers if f"{layer}.".startswith(f"{wanted}.")}:
        return found
    outer = dict.fromkeys(".".join(layer.split(".")[:2]) for layer in layers)
    raise UserError(
        f"freeze_layers: there is no layer {wanted!r}. Give a share such as 50%, or some of "
        f"{', '.join(outer)}"
    )
