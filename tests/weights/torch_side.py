"""Run where PyTorch is: saves each case's ``state_dict``, an input, and its output.

The layers are written from their papers' equations, and have the keys of the published code.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F


def weight(*shape):
    return nn.Parameter(torch.randn(shape) / (2 * np.prod(shape[1:]) ** 0.5))


class Hypercomplex(nn.Module):
    """Without a ``window``, a dense layer."""

    def __init__(self, inputs, outputs, window=(), bias="bias", transposed=False, **geometry):
        super().__init__()
        self.window, self.transposed, self.geometry = window, transposed, geometry
        self.bias_key = bias
        sizes = outputs // self.n, inputs // self.n
        self.declare(*(sizes[::-1] if transposed else sizes), *window)
        if bias:
            self.register_parameter(bias, weight(outputs))

    def added(self):
        return getattr(self, self.bias_key) if self.bias_key else None

    def forward(self, x):
        if not self.window:
            return F.linear(x, self.matrix(), self.added())
        function = getattr(F, f"conv{'_transpose' * self.transposed}{len(self.window)}d")
        return function(x, self.matrix(), self.added(), **self.geometry)


class Quaternion(Hypercomplex):
    """Parcollet's and SpeechBrain's. Their dense layers store (in, out)."""

    n = 4

    def declare(self, *shape):
        for part in "rijk":
            setattr(self, f"{part}_weight", weight(*(shape if self.window else shape[::-1])))

    def matrix(self):
        parts = [getattr(self, f"{part}_weight") for part in "rijk"]
        r, i, j, k = parts if self.window else [part.T for part in parts]
        rows = [[r, -i, -j, -k], [i, r, -k, j], [j, k, r, -i], [k, -j, i, r]]
        return torch.cat([torch.cat(row, 1) for row in rows])


class Vectormap(Hypercomplex):
    n = 3

    def declare(self, *shape):
        self.v_weight = nn.Parameter(torch.stack([weight(*shape) for _ in range(3)]))

    def matrix(self):
        a, b, c = self.v_weight
        return torch.cat([torch.cat(row, 1) for row in [[a, b, c], [-c, a, b], [-b, c, a]]])


def phm(n, rule, kernel):
    class PHM(Hypercomplex):
        def declare(self, *shape):
            setattr(self, rule, nn.Parameter(torch.randn(n, n, n) / n**0.5))
            setattr(self, kernel, nn.Parameter(torch.stack([weight(*shape) for _ in range(n)])))

        def matrix(self):
            terms = zip(getattr(self, rule), getattr(self, kernel), strict=True)
            return sum(torch.kron(a.reshape(n, n, *[1] * len(self.window)), s) for a, s in terms)

        def added(self):  # HyperNets' convolutions never add theirs.
            return None if kernel == "F" else super().added()

    PHM.n = n
    return PHM


def real(inputs, outputs, window, bias, **geometry):
    return nn.Conv2d(inputs, outputs, window, bias=bool(bias), **geometry)


def norm(features):
    layer = nn.BatchNorm2d(features)
    for array in (layer.weight, layer.running_var):
        array.uniform_(0.7, 1.3)
    for array in (layer.bias, layer.running_mean):
        array.normal_(0, 0.2)
    return layer


class Block(nn.Module):
    def __init__(self, conv, inputs, width, stride, bottleneck, shortcut):
        super().__init__()
        plan = [(inputs, width, 3, stride), (width, width, 3, 1)]
        if bottleneck:
            plan = [(inputs, width, 1, 1), (width, width, 3, stride), (width, 4 * width, 1, 1)]
        self.depth, self.outputs, self.skip = len(plan), plan[-1][1], shortcut
        for index, sizes in enumerate(plan, 1):
            setattr(self, f"conv{index}", conv(*sizes))
            setattr(self, f"bn{index}", norm(sizes[1]))
        changes = stride > 1 or inputs != self.outputs
        layers = [conv(inputs, self.outputs, 1, stride), norm(self.outputs)] if changes else []
        setattr(self, shortcut, nn.Sequential(*layers))

    def forward(self, x):
        y = x
        for index in range(1, self.depth + 1):
            y = getattr(self, f"bn{index}")(getattr(self, f"conv{index}")(y))
            y = y.relu() if index < self.depth else y
        return (y + getattr(self, self.skip)(x)).relu()


class ResNet(nn.Module):
    """With ``imagenet``, torchvision's names and stem. Otherwise the PHM paper's and HyperNets'."""

    def __init__(
        self, kind, width, blocks, head, bottleneck=False, imagenet=False, bias=None, classes=10
    ):
        super().__init__()
        widths = [width << stage for stage in range(len(blocks))] if np.isscalar(width) else width

        def conv(inputs, outputs, size, stride):
            return kind(inputs, outputs, (size, size), bias, stride=stride, padding=size // 2)

        self.imagenet, self.channels = imagenet, 3 if getattr(kind, "n", 3) == 3 else 4
        self.conv1 = conv(self.channels, widths[0], *((7, 2) if imagenet else (3, 1)))
        self.bn1, inputs = norm(widths[0]), widths[0]
        self.blocks = []
        shortcut = "downsample" if imagenet else "shortcut"
        for stage, count in enumerate(blocks):
            for index in range(count):
                stride = 2 if stage and not index else 1
                self.blocks.append(Block(conv, inputs, widths[stage], stride, bottleneck, shortcut))
                inputs = self.blocks[-1].outputs
            setattr(self, f"layer{stage + 1}", nn.Sequential(*self.blocks[-count:]))
        setattr(self, "fc" if imagenet else "linear", head(inputs, classes))

    def forward(self, x):
        x = self.bn1(self.conv1(F.pad(x, (0, 0, 0, 0, self.channels - 3, 0)))).relu()
        x = F.max_pool2d(x, 3, 2, 1) if self.imagenet else x
        for block in self.blocks:
            x = block(x)
        return (self.fc if self.imagenet else self.linear)(x.mean((2, 3)))


class SpeechBrainConv(Quaternion):
    """It takes (batch, time, frequency, channels), swaps the ends, and stores a bias of zeros."""

    def __init__(self):
        super().__init__(8, 12, (3, 1), bias=None)
        self.register_buffer("bias", torch.zeros(12))

    def forward(self, x):
        return super().forward(x.movedim(1, -1).transpose(1, -1)).transpose(1, -1).movedim(-1, 1)


def cases():
    up = {"transposed": True, "stride": 2, "padding": 1, "output_padding": (1, 0)}
    rows, images, photos = (2, 8), (2, 8, 4, 5), (2, 3, 16, 16)
    return {
        "quaternion_dense": (Quaternion(8, 12), rows),
        "speechbrain_dense": (Quaternion(8, 8, bias="b"), rows),
        "quaternion_1d": (Quaternion(8, 12, (3,), stride=2, padding=1), (2, 8, 7)),
        "speechbrain_2d": (SpeechBrainConv(), images),
        "quaternion_up": (Quaternion(8, 12, (3, 2), **up), images),
        "vectormap": (Vectormap(6, 9, (3, 2)), (2, 6, 4, 5)),
        "vectormap_up": (Vectormap(6, 9, (3, 2), **up), (2, 6, 4, 5)),
        "phm_dense": (phm(2, "a", "s")(8, 6), rows),
        "hypernets_dense": (phm(2, "A", "S")(8, 8), rows),
        "phc": (phm(2, "A", "F")(8, 6, (3, 2)), images),
        "phm_conv": (phm(2, "a", "s")(8, 6, (3, 2)), images),
        "phc_up": (phm(2, "A", "F")(8, 6, (3, 2), **up), images),
        "real_grouped": (nn.Conv2d(8, 6, (3, 2), groups=2), images),
        "real_up": (nn.ConvTranspose2d(8, 6, (3, 2), 2, 1, (1, 0)), images),
        "norm": (norm(8), images),
        "flattened": (nn.Sequential(nn.Flatten(), nn.Linear(160, 3)), images),
        "flattened_quaternion": (nn.Sequential(nn.Flatten(), Quaternion(160, 4)), images),
        "qphm18": (ResNet(Quaternion, 20, (2, 2, 2, 2), phm(5, "a", "s")), photos),
        "vphm": (ResNet(Vectormap, 15, (1, 1), phm(5, "a", "s")), photos),
        "phresnet": (ResNet(phm(4, "A", "F"), 4, (1, 1), nn.Linear, bias="bias"), photos),
        "phresnet_n2": (ResNet(phm(2, "A", "F"), (6, 10), (1, 1), nn.Linear, bias="bias"), photos),
        "phresnet_n1": (ResNet(phm(1, "A", "F"), 4, (1,), Quaternion, classes=8), photos),
        "torchvision": (ResNet(real, 4, (1, 1), nn.Linear, bottleneck=True, imagenet=True), photos),
    }


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    for name, (module, shape) in cases().items():
        x = torch.randn(shape)
        ends = {"x": x.movedim(1, -1), "y": module.eval()(x).movedim(1, -1)}
        np.savez(Path(sys.argv[1], name), **ends, **module.state_dict())
