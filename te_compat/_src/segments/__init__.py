"""From segment ids to documents, positions, lengths and offsets. Knows nothing of TE.

Each rule is written once, for both NumPy and JAX. Concrete ids are handled in NumPy, and a bad row
raises an error. Traced ids are handled in JAX, and a bad row is flagged.
"""
