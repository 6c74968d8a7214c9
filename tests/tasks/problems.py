"""A tiny problem for each task, which a tiny model learns in seconds."""

import numpy as np

import hyperjax as hj

RESNET = {"model": {"name": "quat18", "width": 8, "blocks": (1,), "method": "block"}}
UNET = {"model": {"name": "unet", "conv": "quaternion", "width": 8, "depth": 1, "method": "block"}}
RECIPE = {"epochs": 4, "batch_size": 10, "optimiser": {"learning_rate": 0.03}}


def blobs(count=120):
    """9×11 noise with a red or a blue square, or both, and a mask of those: 1 and 2."""
    random = np.random.default_rng(0)
    images, masks = (
        random.integers(0, 60, (count, 9, 11, 3), np.uint8),
        np.zeros((count, 9, 11), np.uint8),
    )
    for index in range(count):
        for value, channel, left in ((1, 0, 0), (2, 2, 6)):
            if (index % 3 + 1) & value:
                top, size = random.integers(4), random.integers(2, 6)
                masks[index, top : top + size, left : left + size] = value
                images[index, masks[index] == value, channel] = 230
    return images, masks


def problem(task):
    """Its config and its arrays."""
    images, masks = blobs()
    areas = np.stack([(masks == value).sum((1, 2)) for value in (1, 2)], 1)
    noise = np.random.default_rng(1).normal(0, 50, images.shape)
    arrays = {
        "multilabel": {"x": images, "y": areas > 0, "class_names": ["red", "blue"]},
        "regression": {
            "x": images,
            "y": areas * [1000, 0.001] + [5000, 0],
            "class_names": ["r", "b"],
        },
        "segmentation": {"x": images, "y": masks * 10},
        "reconstruction": {"x": np.uint8((images + noise).clip(0, 255)), "y": images},
    }[task]
    is_dense = task in ("segmentation", "reconstruction")
    augmentation = {"data": {"flip": 0.5, "pad_crop": 1}} if is_dense else {}
    return {"task": task} | RECIPE | (UNET if is_dense else RESNET) | augmentation, arrays


def tones(count=90):
    """Series of 10 to 90 steps whose class is their pitch."""
    random = np.random.default_rng(0)
    lengths, labels = random.integers(10, 91, count), np.arange(count) % 2
    series = [
        np.float32(np.sin(np.arange(steps) * (0.3 + 2 * label) + random.random())[:, None] * [1, 2])
        for steps, label in zip(lengths, labels, strict=True)
    ]
    return {"x": series, "y": np.array(["low", "high"])[labels]}


SERIES = RECIPE | {"data": {"layout": "NTC", "dtype": "float32", "normalise": True, "pad_crop": 2}}


class Quantile(hj.Task):
    """A user's own, with an argument, and with two outputs for each target."""

    minimise, maximise = ("width",), ("coverage",)

    def __init__(self, level=0.9):
        self.level = level

    @property
    def num_outputs(self):
        return 2

    def loss(self, outputs, targets):
        levels, errors = np.array([1 - self.level, self.level], np.float32), targets - outputs
        return (errors * (levels - (errors < 0))).mean(-1)

    def metrics(self, scores, targets):
        is_inside = (scores[:, :1] <= targets) & (targets <= scores[:, 1:])
        return {"width": np.diff(scores).mean(), "coverage": is_inside.mean()}
