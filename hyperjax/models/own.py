"""The former name of `custom`."""

from hyperjax.models.custom import *  # noqa: F403
from hyperjax.models.custom import is_custom

is_own = is_custom
