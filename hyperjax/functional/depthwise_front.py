"""Moved. This goes once nothing imports it."""

# ruff: noqa
# mypy: ignore-errors
from hyperjax.functional.capsules import depthwise_capsules as as_capsules
from hyperjax.functional.capsules import depthwise_kernel_shape as kernel_shape
from hyperjax.functional.capsules import depthwise_stages as stages
from hyperjax.functional.capsules import least_side
