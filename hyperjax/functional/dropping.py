"""Moved. This goes once nothing imports it."""

# ruff: noqa
# mypy: ignore-errors
from hyperjax.functional.components import dropped, require_droppable, require_rate
