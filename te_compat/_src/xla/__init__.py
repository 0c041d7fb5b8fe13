"""The ``"xla"`` implementation: attention in plain JAX."""
