"""Running a `Call`: find its documents, and hand it to the first implementation that serves it."""

import logging
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from te_compat._src import fallback, partial_shard_map
from te_compat._src.call import Call, Operands, Results
from te_compat._src.jax_ext import lowering, meshes, placement
from te_compat._src.segments import debugging
from te_compat._src.segments.arrays import on_host
from te_compat._src.segments.sources import Source
from te_compat._src.segments.spans import RowLengths, Spans, whole_rows
from te_compat._src.te.detect import detect
from te_compat._src.xla import attention as xla
from te_compat.errors import UnsupportedError

_logger = logging.getLogger("te_compat")


def attend(call: Call) -> Results:
    """Run `call`, leaving any explicit mesh axes to the compiler."""
    is_plain_xla = call.implementations[0] == "xla" and not call.context_parallel
    if is_plain_xla and meshes.shows_sharded_tokens(call.operands.query):
        placement.say_that_rows_are_gathered()
    remaining, dispatch = meshes.remaining_axes(), _dispatch
    if remaining and ("te" in call.implementations or meshes.explicit_axes()):
        refusal = partial_shard_map.refusal(remaining)
        if refusal is None:
            return _attend_in_partial_shard_map(call, remaining)
        if meshes.explicit_axes() or not _falls_back(call):
            raise refusal
        dispatch = partial(_fall_back, refusal=refusal)
    axes = meshes.axes_that_scan_needs_shown(call.operands[:5])
    if axes and not call.context_parallel:
        return _attend_in_partial_shard_map(call, axes)

    def run(arrays: tuple[Operands, Source | None, RowLengths]) -> Results:
        operands, segments, lengths = arrays
        own = replace(call, operands=operands, segments=segments, lengths=lengths)
        return dispatch(own, _find_spans(own))

    query, options = call.operands.query, call.options
    like = Results._make(
        [
            query,
            meshes.Axes(query, slice(3)) if options.returns_lse else None,
            meshes.Axes(query, slice(2, 3)) if options.returns_max_logit else None,
        ]
    )
    return meshes.with_auto_axes(run, (call.operands, call.segments, call.lengths), like=like)


def _attend_in_partial_shard_map(call: Call, remaining: dict[str, int]) -> Results:
    def find(arrays: tuple[Source | None, RowLengths]) -> Spans | None:
        return _find_spans(replace(call, segments=arrays[0], lengths=arrays[1]))

    spans = meshes.with_auto_axes(find, (call.segments, call.lengths), like=0)
    if spans is not None and on_host(spans.q_length):  # They are traced inside the shard_map.
        call = replace(call, max_segments=spans.q_length.shape[1])

    def on_shard(operands: Operands, spans: Spans | None) -> Results:
        return _dispatch(replace(call, operands=operands), spans)

    return partial_shard_map.attend(on_shard, call.operands, spans, call.options, remaining)


def _dispatch(call: Call, spans: Spans | None) -> Results:
    if call.implementations[0] == "te":
        return _on_te(call, spans)
    if not call.follows_backend:
        return _on_xla(call, spans, "it was asked for")
    spans = spans or _whole_rows(call)
    spans = spans._replace(q_length=lowering.with_hook(spans.q_length, _warn_on_a_gpu))
    return _on_xla(call, spans, "JAX's default backend is no GPU")


def _on_te(call: Call, spans: Spans | None) -> Results:
    # Imported here, so that a change in the JAX internals that it uses cannot break "xla".
    from te_compat._src.te import attention as te

    try:
        prepared = te.prepare(call, spans)
        refusal = prepared.backward_refusal
        if refusal is None or not call.may_fall_back:
            return prepared.attend(call.operands, spans)
        if not call.follows_backend:
            raise refusal
        # By default, a program that needs no gradient keeps the kernel.
        return fallback.if_differentiated(
            lambda arrays: prepared.attend(*arrays),
            lambda arrays: _fall_back(replace(call, operands=arrays[0]), arrays[1], refusal),
            (call.operands, spans),
        )
    except UnsupportedError as error:
        if not _falls_back(call):
            raise
        return _fall_back(call, spans, error)


def _falls_back(call: Call) -> bool:
    """By default, a missing or broken TransformerEngine is an error."""
    return call.may_fall_back and not (call.follows_backend and detect().status != "ok")


def _fall_back(call: Call, spans: Spans | None, refusal: UnsupportedError) -> Results:
    if call.follows_backend:
        fallback.warn(refusal)
    reason = f'"te" does not support {refusal.feature}, which needs {refusal.needs}'
    return _on_xla(call, spans, reason)


def _on_xla(call: Call, spans: Spans | None, reason: str) -> Results:
    _logger.info('Attention over %s runs on "xla", because %s.', call.operands.query.shape, reason)
    return xla.attend(call, spans)


def _find_spans(call: Call) -> Spans | None:
    """None if one document fills each row."""
    parallel, q_length = call.context_parallel, call.operands.query.shape[1]
    in_steps = parallel is not None and parallel._runs_in_steps
    arguments = call.max_segments, call.order, in_steps and q_length == call.operands.key.shape[1]
    spans = None
    if call.segments is not None:
        debugging.report_bad_rows(lambda source: source.spans(*arguments), call.segments)
        spans = call.segments.spans(*arguments)
    return (spans or _whole_rows(call)).cut_to(call.lengths) if call.lengths.are_given else spans


def _whole_rows(call: Call) -> Spans:
    batch, q_length = call.operands.query.shape[:2]
    return whole_rows(batch, q_length, call.operands.key.shape[1])


def _warn_on_a_gpu(platforms: Sequence[str]) -> None:
    if {"cuda", "rocm", "gpu"} & set(platforms):
        warnings.warn(
            'te_compat chose the slower "xla" attention, because JAX\'s default backend is no GPU, '
            'but this program is lowered for one. Pass implementation="te" or "xla", or set '
            "TE_COMPAT_IMPLEMENTATION.",
            stacklevel=2,
        )
