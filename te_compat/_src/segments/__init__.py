"""From segment ids to documents, positions, lengths and offsets. Knows nothing of TE.

Every rule is written once and runs on NumPy for concrete ids, where a bad row raises, and on JAX
for traced ids, where it is flagged.
"""
