"""All use of JAX's internals. Nothing here knows of TransformerEngine."""
