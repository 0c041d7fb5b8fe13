- id: te-compat-audit
  name: te-compat audit
  description: Find what a TransformerEngine upgrade breaks.
  entry: te-compat audit .
  language: python
  # Guards, environment variables and re-exports are judged over the whole tree.
  pass_filenames: false
  types_or: [python, jupyter]
- id: te-compat-fix
  name: te-compat audit --fix
  description: Rewrite what a TransformerEngine upgrade breaks, and report the rest.
  entry: te-compat audit . --fix
  language: python
  pass_filenames: false
  types_or: [python, jupyter]
