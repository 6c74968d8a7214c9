"""The definitions, in plain JAX, that every backend must equal, and their arithmetic. Internal."""
