"""Now in `export`."""

from hyperjax.weights import export

scores_function, to_bytes = export.scores_function, export.to_jax_export
