"""Random crops of 500×375 photographs to 224×224, beside a PyTorch DataLoader. No model runs.

    python benchmarks/streaming.py [FOLDER] [--images 1000] [--rounds 5] [--memory]

FOLDER holds a folder of images for each class. Without one, photograph-like JPEGs are made. Every
loader uses all the cores that the process may, so choose them with taskset. After a warm-up the
loaders take turns, an epoch at a time, and each one's median counts.
"""

import argparse
import concurrent.futures
import io
import math
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sized
from pathlib import Path
from typing import Any

import numpy as np
from loky import cpu_count as cores
from PIL import Image

from hyperjax import data

HEIGHT, WIDTH, SIDE, CLASSES, BATCH = 375, 500, 224, 10, 50
WARM_UP_SECONDS = 8  # Long enough for every loader's processes to start.
Loader = Callable[[int], Iterable[Sized]]  # The batches of an epoch.


def photograph(random: np.random.Generator) -> bytes:
    """Noise with a photograph's 1/f spectrum, saved at about the size of ImageNet's files."""
    frequency = np.hypot(np.fft.fftfreq(HEIGHT)[:, None], np.fft.rfftfreq(WIDTH))
    spectrum = np.fft.rfft2(random.normal(size=(4, HEIGHT, WIDTH))) / (frequency + 0.004) ** 1.1
    planes = np.fft.irfft2(spectrum, (HEIGHT, WIDTH))
    pixels = 120 + 45 * (planes[0] + 0.2 * planes[1:]).transpose(1, 2, 0) / planes.std()
    image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
    image.save(file := io.BytesIO(), "JPEG", quality=92, subsampling=0)
    return file.getvalue()


def write_photographs(folder: Path, count: int) -> Path:
    random = np.random.default_rng(0)
    files = [photograph(random) for _ in range(50)]
    for index in range(count):
        path = folder / str(index % CLASSES) / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(files[index % len(files)])
    return folder


def training_split(folder: Path, stream: bool | None) -> data.Split:
    options = data.Options(
        resized_crop=True, image_size=(SIDE,), channels=3, validation_fraction=0, stream=stream
    )
    return data.open_dataset(folder, options).train


def our_loader(train: data.Split) -> Loader:
    def batches(epoch: int) -> Iterable[Sized]:
        order = data.epoch_order(len(train), seed=0, epoch=epoch)
        return train.batches(order[: len(order) // BATCH * BATCH].reshape(-1, BATCH), seed=epoch)

    return batches


class Crops:
    """torchvision's ImageFolder and RandomResizedCrop. Like ours, its pixels stay bytes."""

    def __init__(self, train: data.Split) -> None:
        self.files = [train.name(index) for index in range(len(train))]
        self.labels = train.labels.tolist()

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        with Image.open(self.files[index]) as file:
            image = file.convert("RGB")
        crop = image.crop(random_box(*image.size)).resize((SIDE, SIDE), Image.Resampling.BILINEAR)
        return np.array(crop), self.labels[index]


def random_box(width: int, height: int) -> tuple[int, int, int, int]:
    for _ in range(10):
        area = width * height * np.random.uniform(0.08, 1)
        aspect = (4 / 3) ** np.random.uniform(-1, 1)
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if across <= width and down <= height:
            left, top = np.random.randint([width - across + 1, height - down + 1]).tolist()
            return left, top, left + across, top + down
    side = min(width, height)
    return (width - side) // 2, (height - side) // 2, (width + side) // 2, (height + side) // 2


def torch_loader(train: data.Split) -> Loader:
    import torch

    workers = cores() if cores() > 1 else 0  # On one core, it is quicker with no process.
    crops: Any = Crops(train)
    loader = torch.utils.data.DataLoader(
        crops, BATCH, True, num_workers=workers, persistent_workers=workers > 0, drop_last=True
    )
    return lambda _: (images for images, _ in loader)


def rate(loader: Loader, epoch: int) -> float:
    start = time.perf_counter()
    return sum(len(batch) for batch in loader(epoch)) / (time.perf_counter() - start)


def compare(folder: Path, rounds: int) -> None:
    train = training_split(folder, stream=True)
    loaders = {
        "PyTorch DataLoader": torch_loader(train),
        "hyperjax, streamed": our_loader(train),
        "hyperjax, in memory if it fits": our_loader(training_split(folder, stream=None)),
    }
    for loader in loaders.values():
        end = time.perf_counter() + WARM_UP_SECONDS * (cores() > 1)
        while rate(loader, epoch=0) and time.perf_counter() < end:
            pass
    rates = [[rate(loader, 1 + epoch) for loader in loaders.values()] for epoch in range(rounds)]
    size = statistics.mean(Path(train.name(i)).stat().st_size for i in range(len(train)))
    print(f"{len(train):,} training files of {size / 1000:.0f} KB. Cores: {cores()}.\n")
    print("| Loader | Images a second for each core | Against PyTorch | Least and most |")
    print("|---|---|---|---|")
    for name, own in zip(loaders, np.transpose(rates), strict=True):
        ratios = own / np.transpose(rates)[0]
        print(
            f"| {name} | {np.median(own) / cores():,.0f} | {np.median(ratios):.2f} "
            f"| {ratios.min():.2f} to {ratios.max():.2f} |"
        )


def peak_memory(folder: Path) -> float:
    """In MiB, over opening the folder and streaming an epoch."""
    rate(our_loader(training_split(folder, stream=True)), epoch=0)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def compare_memory(scratch: Path, images: int) -> None:
    fresh = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, fresh, max_tasks_per_child=1) as processes:
        for count in (images, 10 * images):
            peak = processes.submit(peak_memory, write_photographs(scratch / str(count), count))
            print(f"{count:,} images: {peak.result():.0f} MiB in the main process", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Speed of random crops, beside PyTorch.")
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--images", type=int, default=1000, help="how many to make")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--memory", action="store_true", help="a stream's peak memory instead")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        if arguments.memory:
            compare_memory(Path(scratch), arguments.images)
        else:
            folder = arguments.folder or write_photographs(Path(scratch, "jpg"), arguments.images)
            compare(folder, arguments.rounds)


if __name__ == "__main__":
    main()
