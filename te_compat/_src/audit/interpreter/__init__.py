"""An abstract interpreter: it walks a file as one release of TransformerEngine would run it.

`modules.walk` is the entry. The walker is built up in four classes, each deriving from the one
before: `expressions`, `statements`, `definitions` and `modules`. They compute `values`, keep them
in a `scope`, and record what happens in a `trace`.

The interpreter knows Python: a name that is missing, or a call that does not fit its signature.
What TransformerEngine does beyond that is known to the rules, which it calls through `trace.Hooks`.
"""
