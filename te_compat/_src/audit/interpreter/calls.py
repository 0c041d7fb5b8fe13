"""Calls into TransformerEngine, matched against the release's signature."""

import functools
from dataclasses import replace
from typing import NamedTuple

from te_compat._src.audit.api import renames
from te_compat._src.audit.interpreter.trace import ANY_ARGUMENT, Binding, BoundCall, Note, Recorder
from te_compat._src.audit.interpreter.values import (
    FAILED,
    UNKNOWN,
    Call,
    Constant,
    Guard,
    Instance,
    LayerMethod,
    Symbol,
    Value,
    is_none,
)

_SETS_GUARD = (":global_shard_guard", ":autocast", ":fp8_autocast")
_FOR_FLAX = ("variables", "rngs", "method", "mutable", "capture_intermediates")


class Signature(NamedTuple):
    positions: tuple[str, ...]
    defaults: dict[str, str | None]
    """Every named parameter; None if it is required."""
    takes_any_position: bool
    takes_any_keyword: bool

    @property
    def required(self) -> list[str]:
        return [name for name, default in self.defaults.items() if default is None]


class _Shape(NamedTuple):
    """A call, without its values."""

    by_position: int
    keywords: tuple[str, ...]
    has_hidden_arguments: bool
    declared: frozenset[str]


@functools.cache
def _signature(parameters: tuple[str, ...]) -> Signature:
    star = next((at for at, x in enumerate(parameters) if x[0] == "*"), len(parameters))
    split = [x.partition("=") for x in parameters if x[0] != "*"]
    defaults = {name: default or None for name, _, default in split}
    return Signature(
        tuple(defaults)[:star], defaults, "*args" in parameters, "**kwargs" in parameters
    )


def call_symbol(
    run: Recorder, function: Symbol, call: Call, declared: frozenset[str] = frozenset()
) -> Value:
    """`declared` are the fields that a subclass of the user's adds or gives defaults of its own."""
    key, site = function.key, call.site
    fact = run.release.fact(key)
    if FAILED in call.values or fact is None:
        return run.is_blocked(site)
    is_class = fact.kind in ("class", "layer", "enum")
    if fact.parameters is None:
        if fact.kind != "enum":
            run.unchecked(site, key, "its signature comes from outside TransformerEngine")
        return Instance(key) if is_class else UNKNOWN

    signature = _signature(tuple(fact.parameters))
    positional = call.positional[function.wants_self :]
    given = dict(zip(signature.positions, positional, strict=False))
    keywords = {name: value for name, value in call.keywords if name not in declared}
    shape = _Shape(len(positional), tuple(keywords), call.has_hidden_arguments, declared)
    faults = _faults(signature, shape)
    if faults:
        faults = _insertions(run, key, signature, shape) or faults
    notes = [Note(site, rule, key, subject) for rule, subject in faults]
    given |= keywords
    enabled = _enabled(given, call)
    bound = BoundCall(site, key, given, call.has_hidden_arguments, enabled | function.made_with)
    refusals = (hook.refusal(run, bound, notes) for hook in run.hooks)
    exception, notes = next(filter(None, refusals), ("TypeError", notes))
    if notes:
        run.raises(exception, *notes)
        # What takes the result is judged on its own, as if this call had been mended.
        return Instance(key) if fact.kind == "class" else FAILED if is_class else UNKNOWN

    run.passes(site)
    if call.has_hidden_arguments:
        run.unchecked(site, key, "some arguments are hidden in * or **, or are given elsewhere")
    defaults = {
        name: default
        for name, default in signature.defaults.items()
        if default and not (call.has_hidden_arguments or name in given or name in declared)
    }
    for hook in run.hooks:
        hook.on_call(run, bound)
        defaults |= hook.implicit_defaults(run, bound)
    if run.is_in_own_file:
        binding = Binding(key, signature.positions, len(positional), defaults, run.doubt)
        run.trace.bindings[site, key.partition(":")[2]] = binding
    if key.endswith(_SETS_GUARD):
        erases = not bound.may_set("resource", "mesh_resource")
        run.trace.sets_guard |= not erases
        run.guards += not erases
        return Guard(site, key, erases)
    return Instance(key, enabled) if is_class else UNKNOWN


def _enabled(given: dict[str, Value], call: Call) -> frozenset[str]:
    names = {x for x, value in given.items() if not isinstance(value, Constant) or value.value}
    return frozenset(names | ({ANY_ARGUMENT} if call.has_hidden_arguments else set()))


def _faults(signature: Signature, shape: _Shape) -> list[tuple[str, str]]:
    """Why Python would refuse the call: a rule and an argument for each reason."""
    by_position = signature.positions[: shape.by_position]
    unknown = [name for name in shape.keywords if name not in signature.defaults]
    faults = [("repeated-argument", name) for name in shape.keywords if name in by_position]
    if not signature.takes_any_keyword:
        faults += [("unknown-argument", name) for name in unknown]
    most = len(signature.positions) + len(shape.declared)
    if shape.by_position > most and not signature.takes_any_position:
        faults.append(("extra-positional", str(len(signature.positions))))
    if not shape.has_hidden_arguments:
        # An argument under its other name is one fault, not two.
        renamed = map(renames.other_name, unknown)
        covered = {*by_position, *shape.keywords, *shape.declared, *renamed}
        faults += [("missing-argument", x) for x in signature.required if x not in covered]
    return faults


def _insertions(
    run: Recorder, key: str, signature: Signature, shape: _Shape
) -> list[tuple[str, str]]:
    """New required parameters amid a call's positions. Python would blame the last ones."""
    for fact in run.release.earlier_facts(key):
        earlier = _signature(tuple(fact.parameters or ()))
        if not _faults(earlier, shape):
            known = {*earlier.defaults, *map(renames.other_name, earlier.defaults)}
            new = [name for name in signature.required if name not in known]
            if not set(new).isdisjoint(signature.positions[: shape.by_position]):
                return [("missing-argument", name) for name in new]
            break
    return []


def call_instance(run: Recorder, instance: Instance, call: Call, method: str = "__call__") -> Value:
    key = run.release.member(instance.key, method)
    return call_symbol(run, Symbol(key, made_with=instance.made_with), call) if key else UNKNOWN


def call_through_flax(run: Recorder, method: LayerMethod, call: Call) -> Value:
    if method.name in ("bind", "clone", "copy"):
        return method.layer
    keywords = dict(call.keywords)
    if "method" in keywords and not is_none(keywords["method"]):
        run.unchecked(call.site, method.layer.key, "it is run with method=")
        return UNKNOWN
    # flax.nnx's bridge has a lazy_init that takes the layer's arguments and nothing else.
    positional = call.positional[method.name != "lazy_init" :]
    rest = tuple((name, value) for name, value in call.keywords if name not in _FOR_FLAX)
    result = call_instance(run, method.layer, replace(call, positional=positional, keywords=rest))
    return method.layer if method.name == "lazy_init" else result
