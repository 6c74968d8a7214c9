"""Moved. This goes once nothing imports it."""

# ruff: noqa
# mypy: ignore-errors
from hyperjax.functional.norms import Moments, scale_and_shift, zero_masked
from hyperjax.functional.norms import batch_moments as measure
