"""What is particular to a kind of target. The trainer asks the task, and has no branch for it."""

from hyperjax.tasks.base import Task
from hyperjax.tasks.classification import Classification
from hyperjax.tasks.multilabel import Multilabel
from hyperjax.tasks.reconstruction import Reconstruction
from hyperjax.tasks.regression import Regression
from hyperjax.tasks.segmentation import Segmentation

__all__ = ["Classification", "Multilabel", "Reconstruction", "Regression", "Segmentation", "Task"]

BY_NAME: dict[str, type[Task]] = {
    kind.reads: kind
    for kind in (Classification, Multilabel, Regression, Segmentation, Reconstruction)
}
