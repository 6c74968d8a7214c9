"""Moved. This goes once nothing imports it."""

# ruff: noqa
# mypy: ignore-errors
from hyperjax.checks import require_feature_axis, require_features
from hyperjax.functional.linear import Operands, masked
from hyperjax.functional.rules import expanded
