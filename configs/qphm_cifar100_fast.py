"""QPHM-18 on CIFAR-100, in a sixth of its paper's epochs. See docs/results.md.

python train.py --config=configs/qphm_cifar100_fast.py
"""

from ml_collections import ConfigDict

from hyperjax import recipes


def get_config() -> ConfigDict:
    config = recipes.resnet_paper_cifar("qphm18", "tfds:cifar100")
    config.epochs = 20
    config.label_smoothing = 0.1
    config.optimiser.update(name="adamw", learning_rate=1.5e-2, weight_decay=0.05)
    config.optimiser.no_decay = ("*/bias", "*/scale")
    config.schedule.warmup_fraction = 0.15
    return config
