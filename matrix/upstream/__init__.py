"""TransformerEngine's own attention tests on other releases, with and without the patch.

`nox -s upstream -- PATH` runs them from a git checkout. None of their code is kept here.
"""
