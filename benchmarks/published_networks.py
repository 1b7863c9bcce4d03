"""Exports today's vision networks from their makers' own definitions, as `python published_networks.py NAME FILE`.

It runs in an environment of its own, since torchvision needs another torch than ExecuTorch does. The weights are
random, which does not change the time.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from exports import PUBLISHED


def _yolo(name: str) -> Any:
    os.environ["YOLO_OFFLINE"] = "true"
    from ultralytics.nn.tasks import DetectionModel

    network = _calibrated(DetectionModel(f"{name}.yaml", verbose=False), PUBLISHED[name]).fuse(verbose=False)
    head = network.model[-1]
    head.export = True
    head.format = "onnx"
    for module in network.modules():
        if hasattr(module, "forward_split"):  # Ultralytics' own exporter does this too.
            module.forward = module.forward_split
    return network


def _timm(name: str, architecture: str) -> Any:
    import timm

    return _calibrated(timm.create_model(architecture), PUBLISHED[name])


class _BoxesAndLogits(nn.Module):  # type: ignore[misc]
    def __init__(self, detector: Any) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, x: Any) -> Any:
        result = self.detector(x)
        return result.logits, result.pred_boxes


def _rt_detr(name: str) -> Any:
    """This is RT-DETR with a ResNet-18, the smallest that its authors publish."""
    from transformers import RTDetrConfig, RTDetrForObjectDetection, RTDetrResNetConfig

    widths = [64, 128, 256, 512]
    backbone = RTDetrResNetConfig(depths=[2] * 4, hidden_sizes=widths, layer_type="basic", out_indices=[2, 3, 4])
    config = RTDetrConfig(
        backbone_config=backbone,
        freeze_backbone_batch_norms=False,
        encoder_in_channels=widths[1:],
        hidden_expansion=0.5,
        decoder_layers=3,
        num_labels=80,
    )
    return _calibrated(_BoxesAndLogits(RTDetrForObjectDetection(config)), PUBLISHED[name])


def _calibrated(network: Any, side: int) -> Any:
    """Lets the batch norms see some input, so that values neither vanish nor blow up."""
    network.eval()
    for name, parameter in network.named_parameters():
        if name.endswith("gamma"):  # ConvNeXt's blocks would otherwise add a millionth of their result.
            nn.init.constant_(parameter, 0.5)
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.train()
            module.momentum = 1
            nn.init.constant_(module.weight, 0.5)
            nn.init.constant_(module.bias, 1)  # Without a shift, random layers amplify each rounding.
    with torch.no_grad():
        network(torch.randn(4, 3, side, side))
    return network.eval()


NETWORKS: dict[str, Callable[[str], Any]] = {
    "yolov9t": _yolo,
    "yolo11n": _yolo,
    "yolo26n": _yolo,
    "rt_detr": _rt_detr,
    "mobilenet_v3": partial(_timm, architecture="mobilenetv3_large_100"),
    "mobilenet_v4": partial(_timm, architecture="mobilenetv4_conv_small"),
    "efficientnet_b0": partial(_timm, architecture="efficientnet_b0"),
    "convnext_nano": partial(_timm, architecture="convnext_nano"),
    "vit_tiny": partial(_timm, architecture="vit_tiny_patch16_224"),
}


def export(name: str, path: Path) -> None:
    import onnxslim

    torch.manual_seed(0)
    network = NETWORKS[name](name)
    example = torch.randn(1, 3, PUBLISHED[name], PUBLISHED[name])
    with torch.no_grad():
        network(example)  # A YOLO's head makes its anchors here, and they then become constants.
        torch.onnx.export(network, (example,), path, input_names=["x"], opset_version=18, dynamo=False)
    onnxslim.slim(str(path), str(path))


if __name__ == "__main__":
    export(sys.argv[1], Path(sys.argv[2]))
