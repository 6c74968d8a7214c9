"""Naming, leaving out and matching classes."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from hyperjax.data.examples import TRAIN, Examples, Naming, Source
from hyperjax.data.files import composed
from hyperjax.data.guesses.numbering import by_position, listed_positions
from hyperjax.data.guesses.unlabelled import check_markers
from hyperjax.data.labels import as_labels, in_order, is_number
from hyperjax.data.messages import log, some
from hyperjax.data.options import Options
from hyperjax.errors import UserError


def index_classes(
    labels: Mapping[str, np.ndarray], listed: ArrayLike | None, source: str, first_label: int | None
) -> tuple[tuple[str, ...], Naming, dict[str, np.ndarray]]:
    """The classes that all splits share, and each split's labels as indices into them."""
    numbered = {array.dtype.kind != "U" for array in labels.values()}
    if len(numbered) > 1:
        raise UserError(f"{source} labels one split by name and another by number. Use one kind.")
    values = np.unique(np.concatenate(list(labels.values())))
    texts = [str(value) for value in values.tolist()]
    if listed is None:
        names, naming = in_order(texts), Naming.NUMBERED if True in numbered else Naming.FOUND
    else:
        names, naming = _listed_names(listed, source), Naming.LISTED
    index = {name: position for position, name in enumerate(names)}
    if naming is Naming.LISTED and True in numbered:
        positions = listed_positions(values, index, source, first_label)
    elif unlisted := [text for text in texts if text not in index]:
        raise UserError(f"{source} has labels that class_names lacks: {some(unlisted)}. Add them.")
    else:
        positions = np.array([index[text] for text in texts])
    indices = {key: positions[np.searchsorted(values, array)] for key, array in labels.items()}
    return names, naming, indices


def _listed_names(listed: ArrayLike, source: str) -> tuple[str, ...]:
    names = tuple(map(str, as_labels(listed, f"class_names in {source}").tolist()))
    if twice := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise UserError(f"class_names in {source} repeats {some(twice)}. Name each class once.")
    return names


def with_names(source: Source, names: Sequence[str]) -> Source:
    """Gives ``names`` to classes that have only numbers, if there are as many."""
    if source.naming is not Naming.NUMBERED or len(names) != len(source.class_names):
        return source
    return dataclasses.replace(
        source, class_names=tuple(map(composed, names)), naming=Naming.LISTED
    )


def without(source: Source, names: Sequence[str]) -> Source:
    """Drops the classes ``names``, and renumbers the others."""
    unwanted = set(map(composed, names))
    if absent := sorted(unwanted - set(source.class_names)):
        log.warning("%s has no class %s to leave out.", source.name, some(map(repr, absent)))
    if not (present := sorted(unwanted - set(absent))):
        return source
    log.info("Left out of %s: %s.", source.name, some(map(repr, present)))
    kept = {name: i for i, name in enumerate(n for n in source.class_names if n not in unwanted)}
    labels = [kept.get(name, -1) for name in source.class_names]
    splits = {split: examples.relabel(labels) for split, examples in source.splits.items()}
    if not (splits := {split: examples for split, examples in splits.items() if len(examples)}):
        raise UserError(f"--config.data.exclude_classes leaves nothing of {source.name}.")
    return dataclasses.replace(source, class_names=tuple(kept), splits=splits)


def check_trainable(source: Source, splits: dict[str, Examples], options: Options) -> None:
    """Refuses too few classes, and a class that would be scored but never trained."""
    if not options.is_format_1:
        check_markers(source)
    trained = set(np.unique(splits[TRAIN].labels).tolist())
    if len(trained) < 2:
        raise UserError(
            f"{source.name} has training images of fewer than two classes "
            f"({some(source.class_names[label] for label in trained) or 'none'}). "
            + (source.advice or "Add another.")
        )
    untrained = [name for label, name in enumerate(source.class_names) if label not in trained]
    fault = f"{source.name} has no training images of the class {some(map(repr, untrained))}."
    if untrained and source.naming is Naming.LISTED:
        log.warning(fault)
    elif untrained:
        raise UserError(f"{fault} Add some, or set --config.data.exclude_classes.")


def matched(
    source: Source, examples: Examples, class_names: Sequence[str], options: Options
) -> Examples:
    """``examples`` of ``source``, labelled by position in a model's ``class_names``."""
    if 0 < source.one_hot_columns < len(class_names):
        raise UserError(
            f"The one-hot labels of {source.name} have {source.one_hot_columns} columns, but the "
            f"model has {len(class_names)} classes. Give a column for each, or numbers or names."
        )
    index = {composed(name): label for label, name in enumerate(class_names)}
    present = [source.class_names[label] for label in np.unique(examples.labels)]
    unseen = [name for name in present if name not in index]
    if unseen and source.naming is Naming.NUMBERED:
        if options.exclude_classes and not all(map(is_number, class_names)):
            raise UserError(
                f"The classes of {source.name} have only numbers, and data.exclude_classes makes "
                "their positions ambiguous. Give the source class names."
            )
        index = by_position(source, present, class_names, options.first_label) or index
        unseen = [name for name in present if name not in index]
    if not unseen:
        return examples.relabel(index.get(name, -1) for name in source.class_names)
    remedy = "Rename or remove it."
    if all(map(is_number, class_names)) and not any(map(is_number, present)):
        remedy = "Label the images by those numbers, or train with --config.data.class_names."
    raise UserError(
        f"{source.name} has a class that the model never saw: {some(map(repr, unseen))}. "
        f"The model knows {some(map(repr, class_names), 10)}. {remedy}"
    )
