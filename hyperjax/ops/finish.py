"""Moved. This goes once nothing imports it."""

# ruff: noqa
# mypy: ignore-errors
from hyperjax.ops.block import Epilogue


def Finish(shift):
    return Epilogue(shift=shift)
