"""Full-size MobileNetV2, ResNet-18 and ResNet-50. Their weights are random, which does not change the time."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch import nn


class _Residual(nn.Module):  # type: ignore[misc]
    """A residual block, which adds its shortcut to its main path."""

    def __init__(self, main: Any, shortcut: Any) -> None:
        super().__init__()
        self.main = main
        self.shortcut = shortcut

    def forward(self, x: Any) -> Any:
        return self.main(x) + self.shortcut(x)


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> Any:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs, momentum=1))


def _classifier(channels: int) -> list[Any]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)]


def _mobilenet_v2() -> Any:
    layers = [_conv(3, 32, 3, 2), nn.ReLU6()]
    channels = 32
    stages = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))
    for expansion, outputs, blocks, first_stride in stages:
        for stride in (first_stride, *[1] * (blocks - 1)):
            wide = channels * expansion
            expand = [_conv(channels, wide, 1), nn.ReLU6()] if expansion > 1 else []
            block = nn.Sequential(*expand, _conv(wide, wide, 3, stride, wide), nn.ReLU6(), _conv(wide, outputs, 1))
            layers.append(_Residual(block, nn.Identity()) if (stride, channels) == (1, outputs) else block)
            channels = outputs
    return nn.Sequential(*layers, _conv(channels, 1280, 1), nn.ReLU6(), *_classifier(1280))


def _stem() -> list[Any]:
    return [_conv(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]


def _resnet_18() -> Any:
    layers = _stem()
    channels = 64
    for outputs in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = outputs // channels
        main = nn.Sequential(_conv(channels, outputs, 3, stride), nn.ReLU(), _conv(outputs, outputs, 3))
        layers += [_Residual(main, _conv(channels, outputs, 1, 2) if stride == 2 else nn.Identity()), nn.ReLU()]
        channels = outputs
    return nn.Sequential(*layers, *_classifier(channels))


def _resnet_50() -> Any:
    layers = _stem()
    channels = 64
    for narrow, blocks, first_stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for stride in (first_stride, *[1] * (blocks - 1)):
            wide = 4 * narrow
            main = [_conv(channels, narrow, 1), nn.ReLU(), _conv(narrow, narrow, 3, stride), nn.ReLU()]
            shortcut = nn.Identity() if channels == wide else _conv(channels, wide, 1, stride)
            layers += [_Residual(nn.Sequential(*main, _conv(narrow, wide, 1)), shortcut), nn.ReLU()]
            channels = wide
    return nn.Sequential(*layers, *_classifier(channels))


NETWORKS: dict[str, Callable[[], Any]] = {
    "mobilenet_v2": _mobilenet_v2,
    "resnet_18": _resnet_18,
    "resnet_50": _resnet_50,
}


def export(name: str, path: Path) -> None:
    """The weights are the same in every format."""
    torch.manual_seed(0)
    network = NETWORKS[name]()
    example = (torch.randn(1, 3, 224, 224),)
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):  # Without a shift, random layers amplify each rounding.
            nn.init.constant_(module.bias, 1)
    with torch.no_grad():
        network(torch.randn(4, 3, 224, 224))  # This sets the batch norms, so values neither vanish nor blow up.
    if path.suffix == ".onnx":
        torch.onnx.export(network.eval(), example, path, input_names=["x"], output_names=["y"], dynamo=False)
        return
    program = to_edge_transform_and_lower(
        torch.export.export(network.eval(), example), partitioner=[XnnpackPartitioner()]
    )
    path.write_bytes(program.to_executorch().buffer)
