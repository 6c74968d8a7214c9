"""Moved. This goes once nothing imports it."""

# ruff: noqa
# mypy: ignore-errors
from hyperjax.functional.norms import apply_affine


def scale_and_finish(x, scale, shift, residual, relu, is_native):
    return apply_affine(x, scale, shift, residual, relu, "auto" if is_native else "block")
