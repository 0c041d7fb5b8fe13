"""Rewrites that put te_compat's descriptor or layer in place of TransformerEngine's."""

import ast

from te_compat._src.audit.api import keys
from te_compat._src.audit.edits import calls, imports, moves, unneeded
from te_compat._src.audit.edits.comma_list import CommaList
from te_compat._src.audit.edits.editor import Editor, NoSafeRewrite, require, require_start
from te_compat._src.audit.interpreter import syntax
from te_compat._src.audit.interpreter.trace import Binding

_ONLY_IN_TE = {"score_mod", "score_mod_bprop"}
_SHARED_POSITIONS = 13
"""Up to ``window_size``, both layers have the same fields in the same order on every release."""


def segment_descriptor(editor: Editor) -> str:
    call = calls.direct_call(editor, keys.DESCRIPTOR)
    written = dict(zip(("segment_ids", "segment_pos"), call.args, strict=False))
    flags = [x for x in call.keywords if x.arg in unneeded.DESCRIPTOR_FLAGS]
    written |= {str(x.arg): x.value for x in call.keywords}
    require(len(call.args) <= 2 and all(unneeded.has_no_effect(x.value) for x in flags))
    require(written.keys() <= {"segment_ids", "segment_pos", *unneeded.DESCRIPTOR_FLAGS})
    if "segment_pos" not in written or editor.names.may_be_none(written["segment_pos"]):
        # Positions cannot be derived from ids that are already reordered.
        reordered = written.get("is_segment_ids_reordered", ast.Constant(False))
        require(isinstance(reordered, ast.Constant) and not reordered.value)
    CommaList(editor, call).change(removed=flags)
    editor.replaced_names.update(*map(syntax.mentioned, flags))
    return _call_ours(editor, call, "te_compat.segment_descriptor")


def attention_layer(editor: Editor, old: Binding | None, knows_start: bool) -> str:
    if old is None or old.key != keys.DOT_PRODUCT_ATTENTION:
        raise NoSafeRewrite
    call = calls.direct_call(editor, old.key)
    require(not old.shape.has_hidden_arguments and old.shape.by_position <= _SHARED_POSITIONS)
    require(_ONLY_IN_TE.isdisjoint(old.shape.keywords))
    done = _call_ours(editor, call, "te_compat.flax.DotProductAttention")
    added = {}
    if old.defaults.get("transpose_batch_sequence") == "True":
        require_start(knows_start)
        added["transpose_batch_sequence"] = "True"
    # TransformerEngine's layer falls back to plain JAX where it has no kernel, so ours must too.
    added["implementation"] = calls.quoted(editor, "('te', 'xla')")
    return f"{done}; {calls.add(editor, call, added)}"


def _call_ours(editor: Editor, call: ast.Call, dotted: str) -> str:
    moves.require_written_out(editor, call.func)
    text = imports.full_reference(editor, dotted, call.func)
    moves.replace(editor, call.func, text)
    return f"use {dotted}"
