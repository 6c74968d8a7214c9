"""Run by the Python that has PyTorch: scores from real weights, by PyTorch's own layers."""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(4, 8, (3, 2)), nn.BatchNorm2d(8)
        self.up, self.head = nn.ConvTranspose2d(8, 4, (2, 3), 2), nn.Linear(4 * 7 * 4, 3)

    def forward(self, x):
        x = self.up(self.norm(self.stem(nn.functional.pad(x, (0, 0, 0, 0, 1, 0)))).relu())
        return self.head(x.permute(0, 2, 3, 1).flatten(1))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(64, 64, 3, padding=1, bias=False) for _ in "12")
        self.bn1, self.bn2 = nn.BatchNorm2d(64), nn.BatchNorm2d(64)

    def forward(self, x):
        return (x + self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))).relu()


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.fc = nn.Sequential(Block()), nn.Linear(64, 3)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        return self.fc(self.layer1(x).mean((2, 3)))


def main(folder):
    for name, kind in {"own": Own, "own_nnx": Own, "adapted": Own, "qphm": ResNet}.items():
        model = kind()
        state = {key: torch.tensor(x) for key, x in np.load(folder / f"{name}.npz").items()}
        inputs = state.pop("inputs").permute(0, 3, 1, 2)
        model.load_state_dict({key.replace("up/2", "up"): x for key, x in state.items()})
        np.save(folder / name, model.eval()(inputs).softmax(-1).detach())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
