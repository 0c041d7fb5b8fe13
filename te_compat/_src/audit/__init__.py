"""The upgrade audit. It imports neither JAX nor TransformerEngine and runs nothing that it reads.

`discovery` lists the files and `source` parses them. `statements` and `expressions` walk a file
as each release would run it, and `calls` judges what it asks of the release against `api`.
`findings` compares those walks, and `formats` prints the result. `project` drives all of it.
"""
