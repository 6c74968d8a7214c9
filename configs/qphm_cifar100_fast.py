"""QPHM-18 on CIFAR-100, in a quarter of its paper's epochs.

With this recipe resnet18 reaches 77.07%, and rphm18 77.03%: see docs/results.md.

python train.py --config=configs/qphm_cifar100_fast.py
"""

from ml_collections import ConfigDict

from hyperjax import recipes


def get_config() -> ConfigDict:
    return recipes.resnet_fast("qphm18", "tfds:cifar100", epochs=30)
