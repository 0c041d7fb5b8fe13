"""Every change that the patch makes to TransformerEngine."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from te_compat._src.audit.api import keys
from te_compat._src.patch import defaults, descriptor, enums, functions, helpers, layer, spellings
from te_compat._src.patch.in_place import Changes, defaults_of
from te_compat._src.te import loading

FUNCTIONS: tuple[Callable[..., Any], ...] = (
    functions.fused_attn,
    functions.fused_attn_thd,
    functions.is_fused_attn_kernel_available,
    helpers.reorder_causal_load_balancing,
    helpers.inverse_reorder_causal_load_balancing,
    enums.canonicalize_attn_mask_type,
)
"""These replace TE's functions of the same name."""
_WHERE_MISSING: tuple[Any, ...] = (
    descriptor.SequenceDescriptor,
    enums.AttnSoftmaxType,
    enums.CPStrategy,
    enums.ReorderStrategy,
    enums.get_qkv_format,
    helpers.run_length_fill,
    helpers.run_length_fill_flattened,
)


def served(written_for: str | None) -> Changes:
    """Make the changes. If one fails, none stays."""
    with Changes() as changes:
        _serve_layers(changes, written_for)
        _serve_module(changes, loading.module("attention"))
        return changes.pop_all()


def _serve_module(changes: Changes, te: Any) -> None:
    def serve(name: str, ours: Callable[[Any], Callable[..., Any]]) -> None:
        if hasattr(te, name):
            changes.redirect(getattr(te, name), ours)
        else:
            changes.set(te, name, ours(None))

    for function in FUNCTIONS:
        unserved = spellings.SCORE_MOD if function is functions.fused_attn else ()
        serve(function.__name__, partial(spellings.served_by, function, unserved=unserved))
    serve("make_swa_mask", lambda _: helpers.make_swa_mask)
    if hasattr(te, "SequenceDescriptor"):
        factory = te.SequenceDescriptor.from_segment_ids_and_pos.__func__
        changes.redirect(factory, partial(spellings.served_by, descriptor.from_segment_ids_and_pos))
    for stand_in in _WHERE_MISSING:
        changes.add(te, stand_in.__name__, stand_in)
    for name, value in (enums.AttnMaskType.__members__ | enums.MASK_METHODS).items():
        changes.add(te.AttnMaskType, name, value)
    for name, method in enums.LAYOUT_METHODS.items():
        changes.add(te.QKVLayout, name, method)


def _serve_layers(changes: Changes, written_for: str | None) -> None:
    attention = _layer(keys.DOT_PRODUCT_ATTENTION)
    installed = defaults_of(attention)
    gate = inspect.signature(loading.module("attention").is_fused_attn_kernel_available)
    habits = defaults.Habits.shown_by(gate.parameters, installed.get("dtype") is not None)
    missing = {name: x for name, x in layer.NEWER_FIELDS.items() if name not in installed}
    changes.set_defaults(attention, missing)
    if written_for is not None:
        release = defaults.release(written_for)
        habits = defaults.Habits.of(release)
        for key in keys.CHANGED_DEFAULTS:
            changes.set_defaults(_layer(key), defaults.of_fields(release, key))
    # Flax's wrapper stays, and with it the layer's scope and any transformation of the class.
    method = inspect.unwrap(attention.__call__)
    changes.redirect(method, partial(layer.served_call, installed, habits))


def _layer(key: str) -> Any:
    module, _, name = key.removeprefix("jax.").partition(":")
    return getattr(loading.module(module), name)
