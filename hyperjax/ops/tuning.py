"""Moved. This goes once nothing imports it."""

# ruff: noqa
# mypy: ignore-errors
import sys

from hyperjax.backends import autotuning
from hyperjax.backends.autotuning import decided_by

sys.modules[__name__] = autotuning
