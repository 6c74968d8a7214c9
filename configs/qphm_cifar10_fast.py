"""QPHM-18 on CIFAR-10, in a third of its paper's epochs. It reaches 94.68%: see docs/results.md.

python train.py --config=configs/qphm_cifar10_fast.py
"""

from ml_collections import ConfigDict

from hyperjax import recipes


def get_config() -> ConfigDict:
    return recipes.resnet_fast("qphm18", "tfds:cifar10", epochs=40)
