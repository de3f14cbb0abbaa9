"""The three pretrained models in PyTorch. Each takes RGB images from -1 to 1, and returns features."""

from dataclasses import dataclass

import onnx
import timm
import torch
import transformers
from torch import Tensor, nn


class ImageNetLevels(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        mean = images.new_tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
        deviation = images.new_tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
        return ((images + 1) / 2 - mean) / deviation


class ClassToken(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(name)

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images).pooler_output


@dataclass(frozen=True)
class Node:
    inputs: list[str]
    output: str


class OnnxNetwork(nn.Module):
    """An ONNX file of convolutions, PReLUs and residual sums, whose batch norms were merged away."""

    def __init__(self, file: str) -> None:
        super().__init__()
        graph = onnx.load(file).graph
        weights = {each.name: torch.tensor(onnx.numpy_helper.to_array(each)) for each in graph.initializer}
        self.input_name = graph.input[0].name
        self.layers = nn.ModuleList(_layer(node, weights) for node in graph.node)
        self.nodes = [
            Node([name for name in node.input if name not in weights], node.output[0]) for node in graph.node
        ]

    def forward(self, images: Tensor) -> Tensor:
        values = {self.input_name: images}
        for layer, node in zip(self.layers, self.nodes, strict=True):
            values[node.output] = layer(*(values[name] for name in node.inputs))
        return values[self.nodes[-1].output]


class Add(nn.Module):
    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return first + second


def _layer(node: onnx.NodeProto, weights: dict[str, Tensor]) -> nn.Module:
    if node.op_type == "Add":
        return Add()
    if node.op_type == "Reshape":
        return nn.Flatten()
    if node.op_type == "PRelu":
        slopes = weights[node.input[1]].flatten()
        activation = nn.PReLU(len(slopes))
        activation.load_state_dict({"weight": slopes})
        return activation
    if node.op_type == "Conv":
        attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        kernel = weights[node.input[1]]
        convolution = nn.Conv2d(
            in_channels=kernel.shape[1] * attributes["group"],
            out_channels=kernel.shape[0],
            kernel_size=kernel.shape[2:],
            stride=attributes["strides"],
            padding=attributes["pads"][:2],
            groups=attributes["group"],
        )
        convolution.load_state_dict({"weight": kernel, "bias": weights[node.input[2]]})
        return convolution
    raise ValueError(f"no layer is known for the ONNX operator {node.op_type}")


def load_network(pretrained: str) -> nn.Module:
    """`pretrained` is `hf:timm/NAME`, `hf:OWNER/NAME` for a transformer, or an ONNX file."""
    if pretrained.startswith("hf:timm/"):
        model = timm.create_model(pretrained.removeprefix("hf:timm/"), pretrained=True, num_classes=0)
        return nn.Sequential(ImageNetLevels(), model)
    if pretrained.startswith("hf:"):
        return nn.Sequential(ImageNetLevels(), ClassToken(pretrained.removeprefix("hf:")))
    return OnnxNetwork(pretrained)
