"""`te_compat.patch`: TransformerEngine's own attention names, running on te_compat.

`switch` turns it on and off, once `hook` has seen TransformerEngine imported. `names` lists what
changes, and `in_place` makes each change. `spellings` reads a call of any release, and `functions`
and `layer` translate it.
"""
