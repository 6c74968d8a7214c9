"""A quaternion LSTM beside a real one of its size, on speakers that neither has heard.

It reads a folder of recordings named LABEL_SPEAKER_TAKE.wav, as the Free Spoken Digit Dataset's
are. Each band's energy and its first three differences in time are one quaternion, as in Parcollet
and others, 2019. Every fold tests on other speakers.

Run: python examples/spoken_digits.py FOLDER [--folds 6] [--epochs 15] [--workdir runs/spoken]
"""

import argparse
import functools
from pathlib import Path

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import soundfile
from scipy import signal

import hyperjax as hj

BANDS, WINDOW_SECONDS, HOP_SECONDS = 20, 0.032, 0.016
# For 80 inputs, these two have about as many parameters.
CELLS = {
    "quaternion": functools.partial(hj.HyperLSTMCell, 128),
    "real": functools.partial(
        hj.HyperLSTMCell, 52, dense=functools.partial(hj.HyperDense, algebra=hj.algebra.REAL)
    ),
}


class Listener(nn.Module):
    num_classes: int
    cell: str = "quaternion"

    @nn.compact
    def __call__(self, x, lengths, train):
        states = hj.HyperRNN(CELLS[self.cell]())(x)
        is_real = jnp.arange(x.shape[1]) < lengths[:, None]  # The rest only pads the batch.
        mean = states.mean(1, where=is_real[..., None])
        return nn.Dense(self.num_classes)(nn.Dropout(0.2, deterministic=not train)(mean))


def features(samples, rate):
    """``(frames, 4 · BANDS)``: log mel energies, less their mean, and three differences."""
    window, hop = round(WINDOW_SECONDS * rate), round(HOP_SECONDS * rate)
    transform = signal.ShortTimeFFT.from_window("hann", rate, window, window - hop)
    mels = np.log1p(transform.f / 700)
    centres, spacing = np.linspace(0, mels[-1], BANDS + 2, retstep=True)
    triangles = np.maximum(0, 1 - np.abs(mels - centres[1:-1, None]) / spacing)
    energies = np.log(triangles @ transform.spectrogram(samples) + 1e-6).T
    parts = [energies - energies.mean(0)]
    for _ in range(3):
        parts.append(np.gradient(parts[-1], axis=0))
    return np.concatenate(parts, -1).astype(np.float32)


def read_folder(folder):
    files = sorted(Path(folder).glob("*_*_*.wav"))
    recordings = [soundfile.read(file, always_2d=True) for file in files]
    if len({rate for _, rate in recordings}) != 1:
        raise SystemExit(f"{folder} must hold LABEL_SPEAKER_TAKE.wav files of one sample rate.")
    labels, speakers = zip(*(file.name.split("_")[:2] for file in files), strict=True)
    series = [features(samples.mean(1), rate) for samples, rate in recordings]
    return {"x": series, "y": labels, "groups": speakers}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder")
    parser.add_argument("--folds", type=int, default=6)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--workdir", default="runs/spoken")
    arguments = parser.parse_args()
    config = {
        "epochs": arguments.epochs,
        "batch_size": 32,
        "optimiser": {"learning_rate": 5e-3, "clip_norm": 1.0},
        "data": {"layout": "NTC", "dtype": "float32", "normalise": True},
    }
    table = hj.compare(
        config,
        read_folder(arguments.folder),
        model=Listener,
        vary={"model.cell": list(CELLS)},
        folds=arguments.folds,
        workdir=arguments.workdir,
    )
    print(table)


if __name__ == "__main__":
    main()
