"""Classify pictures with a transformers ResNet in float32, and again with its convolutions in `conv2d`.

It fails if a top class differs. For example:

    python tools/resnet_agreement.py microsoft/resnet-50 cat.jpg street.png --emulate h100
"""

import argparse
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageClassification

import mixprec as mxp

SIDE, MEAN, DEVIATION = 224, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's.


def pixels_of(path: Path) -> torch.Tensor:
    picture = Image.open(path).convert("RGB")
    (width, height), half = picture.size, 0.875 * min(picture.size) / 2
    centre = (width / 2 - half, height / 2 - half, width / 2 + half, height / 2 + half)
    values = np.asarray(picture.resize((SIDE, SIDE), Image.Resampling.BICUBIC, centre)) / 255
    return torch.from_numpy((values - MEAN) / DEVIATION).float()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("pictures", nargs="+", type=Path)
    parser.add_argument("--emulate")
    parser.add_argument("--device", help='"cuda" sends each convolution through the GPU')
    arguments = parser.parse_args()

    model = AutoModelForImageClassification.from_pretrained(arguments.model).eval().requires_grad_(False)
    batch = torch.stack(list(map(pixels_of, arguments.pictures))).permute(0, 3, 1, 2)
    expected = model(batch).logits

    def forward(layer: torch.nn.Conv2d, x: torch.Tensor) -> torch.Tensor:
        geometry = {name: getattr(layer, name) for name in ("stride", "padding", "dilation", "groups")}
        with mxp.autocast("bf16"):
            y = mxp.conv2d(x, layer.weight, layer.bias, **geometry, emulate=arguments.emulate, device=arguments.device)
        return torch.as_tensor(y, dtype=torch.float32)

    layers = [layer for layer in model.modules() if isinstance(layer, torch.nn.Conv2d)]
    for layer in layers:
        layer.forward = partial(forward, layer)
    found = model(batch).logits

    for path, ours, theirs in zip(arguments.pictures, found, expected, strict=True):
        tops = (logits.softmax(0).max(0) for logits in (theirs, ours))
        wide, narrow = (f"{model.config.id2label[int(top)].split(',')[0]} ({share:.3f})" for share, top in tops)
        print(f"{path.name}: float32 {wide}, bf16 {narrow}; the logits differ by {(ours - theirs).abs().max():.3f}")
    agreed = int((found.argmax(1) == expected.argmax(1)).sum())
    print(f"With {len(layers)} convolutions in bf16, {agreed} of {len(batch)} top classes agree.")
    sys.exit(agreed < len(batch))


if __name__ == "__main__":
    main()
