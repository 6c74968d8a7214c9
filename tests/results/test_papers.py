"""A paper's figure stands only beside the paper's network on the paper's data."""

import re

import pytest

from hyperjax import models
from hyperjax.data import Preprocessing
from hyperjax.results.papers import FIGURES, figure_for, latency_for
from hyperjax.training.config import packaged_configs, resolve
from hyperjax.training.workdir import Run

# The image shape, and the test images of each class.
MNIST = (28, 28, 1), [980, 1135, 1032, 1010, 982, 892, 958, 1028, 974, 1009]
FASHION = (28, 28, 1), [1000] * 10
CIFAR10 = (32, 32, 3), [1000] * 10
CIFAR100 = (32, 32, 3), [100] * 100
SVHN = (32, 32, 3), [1744, 5099, 4149, 2882, 2523, 2384, 1977, 2019, 1660, 1595]
AFFNIST = (40, 40, 1), [32 * count for count in MNIST[1]]
AFFNIST_PART = (40, 40, 1), MNIST[1]
FIRST = {"data.test_source": "/data/test.mat", "data.test_limit": 10_000}
COPY = {"data.source": "/data/copy"}


def percent(config, overrides, data):
    shape, counts = data
    names = tuple(map(str, range(len(counts))))
    run = Run(resolve(config, overrides), names, Preprocessing(*shape), "", False)
    classes = {name: {"examples": count} for name, count in zip(names, counts, strict=True)}
    result = {"examples": sum(counts), "classes": classes}
    figure = figure_for(run, result, resolve(config).data.source)
    return figure and figure.percent


@pytest.mark.parametrize(
    ("config", "overrides", "data"),
    [
        ("qcn_mnist", {}, MNIST),
        ("qcn_fashion_mnist", COPY, FASHION),
        ("qcn_cifar10", {}, CIFAR10),
        ("qcn_svhn", {}, SVHN),
        ("qcn_affnist", {"data.test_source": "/data/test.mat"}, AFFNIST),
        ("qcn_affnist_shifted", FIRST, AFFNIST_PART),
        ("qphm_cifar10", {}, CIFAR10),
        ("qphm_cifar100", COPY, CIFAR100),
        ("vphm_cifar10", {}, CIFAR10),
        ("vphm_cifar100", {}, CIFAR100),
        ("qphm_imagenet300k", {}, ((224, 224, 3), [50] * 1000)),
        ("qphm_asl", COPY, ((200, 200, 3), [600] * 28)),
    ],
)
def test_a_papers_config_gets_the_figure_that_it_quotes(config, overrides, data):
    text = packaged_configs()[config].read_text("utf-8")
    assert percent(config, overrides, data) == float(re.search(r"reports ([\d.]+)%", text)[1])


@pytest.mark.parametrize(
    ("config", "overrides", "data", "expected"),
    [
        ("qcn_mnist", {"model.name": "qcn_plus", "model.primary_capsules": 8}, MNIST, 99.28),
        ("qcn_mnist", {"model.decoder": "class_independent"}, MNIST, 99.19),
        ("qcn_mnist", {"epochs": 5, "dtype": "bfloat16", "model.remat": True}, MNIST, 99.29),
        ("qcn_mnist", {"data.source": "tfds:fashion_mnist"}, FASHION, 88.99),
        ("qcn_cifar10", {"model.name": "capsnet", "model.capsule_types": 4}, CIFAR10, 62.24),
        ("qphm_cifar100", {"model.name": "resnet18"}, CIFAR100, 72.19),
        ("qcn_mnist", {"model.primary_capsules": 5}, MNIST, None),
        ("qcn_mnist", {"model.share_transforms": True}, MNIST, None),
        ("qcn_mnist", {"data.per_class": 100}, MNIST, None),
        ("qcn_mnist", COPY, FASHION, None),
        ("qcn_fashion_mnist", COPY, MNIST, None),
        ("qcn_fashion_mnist", COPY, ((28, 28, 1), [100] * 10), None),
        ("qcn_fashion_mnist", {"data.source": "sample"}, FASHION, None),
        ("qcn_fashion_mnist", {"data.source": "tfds:kmnist"}, FASHION, None),
        ("qcn_affnist", {}, AFFNIST, None),
        ("qcn_affnist", {"data.test_source": "/data/test_batches/1.mat"}, AFFNIST_PART, 29.9),
        ("qcn_affnist_shifted", FIRST | {"model.name": "aff_capsnet"}, AFFNIST_PART, 93.21),
        ("qcn_affnist", {"data.test_source": "/just_centered/test.mat"}, AFFNIST_PART, None),
        ("qcn_affnist", FIRST | {"data.test_source": "tfds:mnist"}, AFFNIST_PART, None),
        ("qcn_affnist", FIRST | {"data.test_source": "affine:test.mat"}, AFFNIST_PART, None),
        ("qphm_asl", COPY | {"data.test_limit": 28}, ((200, 200, 3), [1] * 28), None),
        ("qphm_cifar10", {"model.head_algebra": "vectormap(5)"}, CIFAR10, None),
        ("qphm_cifar10", {"model.width": 32}, CIFAR10, None),
        ("quickstart", COPY, FASHION, None),
    ],
)
def test_overrides_change_the_figure_or_take_it_away(config, overrides, data, expected):
    assert percent(config, overrides, data) == expected


@pytest.mark.parametrize(
    ("config", "overrides", "shape", "classes", "expected"),
    [
        ("qphm_cifar10", {"dtype": "bfloat16"}, (32, 32, 3), 10, 0.35),
        ("qphm_cifar100", {"model.name": "vect50"}, (32, 32, 3), 100, 0.77),
        ("qphm_imagenet300k", {"model.name": "quat26"}, (224, 224, 3), 1000, 1.71),
        ("qphm_cifar10", {"model.width": 32}, (32, 32, 3), 10, None),
        ("qphm_cifar10", {}, (64, 64, 3), 10, None),
    ],
)
def test_a_latency_is_for_the_papers_network_and_sizes(config, overrides, shape, classes, expected):
    assert latency_for(resolve(config, overrides), shape, classes) == expected


def test_no_network_has_two_figures_on_one_data_set():
    keys = {(f.data, models.create(f.model, **f.overrides)) for f in FIGURES}
    assert len(keys) == len(FIGURES)
