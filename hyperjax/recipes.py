"""Starting points for config files. Each returns a new ``ConfigDict`` that has every key."""

from flax.traverse_util import unflatten_dict
from ml_collections import ConfigDict

from hyperjax.training.config import defaults

__all__ = [
    "base",
    "capsule_fast",
    "capsule_paper",
    "resnet_fast",
    "resnet_paper",
    "resnet_paper_cifar",
]


def base(model: str = "qcn", source: str = "sample") -> ConfigDict:
    """Adam at 1e-3 with cosine decay, for 10 epochs in batches of 128.

    >>> from hyperjax import recipes
    >>> recipes.base("qphm18").model.name
    'qphm18'
    """
    config = ConfigDict(unflatten_dict(defaults(), sep="."), type_safe=False)
    config.model.name = model
    config.data.source = source
    return config


def capsule_paper(source: str) -> ConfigDict:
    """QCN as its paper trains it: Adam at 1e-4, × 0.96 in each of 50 epochs, no augmentation.

    >>> from hyperjax import recipes
    >>> recipes.capsule_paper("tfds:mnist").epochs
    50
    """
    config = base("qcn", source)
    config.epochs = 50
    config.batch_size = 128
    config.optimiser.update(name="adam", learning_rate=1e-4)
    config.schedule.update(name="staircase", decay=0.96, stairs=50)
    return config


def capsule_fast(source: str, epochs: int) -> ConfigDict:
    """QCN in few epochs: Adam at 1e-3 with a warm-up and cosine decay, on all the training data.

    There is no validation split. To tune, set ``data.validation_fraction``.

    >>> from hyperjax import recipes
    >>> recipes.capsule_fast("tfds:mnist", epochs=3).schedule.name
    'cosine'
    """
    config = base("qcn", source)
    config.epochs = epochs
    config.optimiser.learning_rate = 1e-3
    config.schedule.warmup_fraction = 0.1
    config.data.validation_fraction = 0.0
    return config


def resnet_paper(model: str, source: str) -> ConfigDict:
    """A ResNet as the PHM paper trains it: Nesterov SGD at 0.1, 10 of 120 epochs a warm-up.

    >>> from hyperjax import recipes
    >>> recipes.resnet_paper("qphm50", "tfds:imagenet2012").optimiser.name
    'sgd'
    """
    config = base(model, source)
    config.epochs = 120
    config.batch_size = 100
    config.optimiser.update(name="sgd", learning_rate=0.1, momentum=0.9, weight_decay=1e-4)
    config.schedule.update(name="cosine", warmup_fraction=10 / 120)
    config.schedule.least_warmup_steps = 200  # A short trial would diverge; a whole run has more.
    config.data.normalise = True
    return config


def resnet_paper_cifar(model: str, source: str) -> ConfigDict:
    """`resnet_paper` with that paper's crops, flips and normalisation for CIFAR.

    >>> from hyperjax import recipes
    >>> recipes.resnet_paper_cifar("vphm18", "tfds:cifar100").data.pad_crop
    4
    """
    config = resnet_paper(model, source)
    config.data.update(pad_crop=4, flip=0.5, statistics_of=source)
    config.data.update(mean=(0.4914, 0.4822, 0.4465), std=(0.2023, 0.1994, 0.2010))
    return config


def resnet_fast(model: str, source: str, epochs: int) -> ConfigDict:
    """A ResNet for CIFAR in few epochs: Muon, in bfloat16, on all the training data.

    There is no validation split. To tune, set ``data.validation_fraction``.

    >>> from hyperjax import recipes
    >>> recipes.resnet_fast("vphm18", "tfds:cifar10", epochs=40).optimiser.name
    'muon'
    """
    config = resnet_paper_cifar(model, source)
    config.update(epochs=epochs, batch_size=500, dtype="bfloat16", label_smoothing=0.1)
    config.optimiser.update(name="muon", learning_rate=0.02, weight_decay=0.2)
    config.schedule.update(name="linear", warmup_fraction=0.1, least_warmup_steps=0)
    config.data.update(erase=12, validation_fraction=0.0)
    return config
