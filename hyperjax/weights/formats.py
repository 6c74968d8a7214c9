"""Now in `export`."""

from hyperjax.weights.export import format_of

named_by = format_of
