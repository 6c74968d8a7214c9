"""Moved. This goes once nothing imports it."""

# ruff: noqa
# mypy: ignore-errors
from hyperjax.functional.capsules import *
