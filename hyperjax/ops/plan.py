"""Moved. This goes once nothing imports it."""

# ruff: noqa
# mypy: ignore-errors
from hyperjax.backends import METHODS, default_device, require_method
from hyperjax.backends.product import is_native
