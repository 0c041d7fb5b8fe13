"""The upgrade audit. It imports neither JAX nor TransformerEngine and runs nothing that it reads.

- `api` knows what each release of TransformerEngine offers.
- `files` finds and parses the user's files.
- `interpreter` walks a file as each release would run it, and records a trace.
- `rules` has one file for each kind of finding.
- `findings` compares the traces, `project` does so for a whole tree, and `report` prints them.

Each imports only from those above it in this list.
"""
