"""A ``lax.cond`` that keeps no more for the backward pass than its branches would alone.

JAX passes every residual of a branch out through the condition, in slots that the branches share.
Unless all of them put the same array in a slot, that copies it. For attention those are the
operands, the output and a dense mask. Here the backward pass takes such arrays from where they are.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from te_compat._src.jax_ext.flags import standard_flags
from te_compat.errors import UnsupportedError

_Result = TypeVar("_Result")
_Arrays = list[Any]
_Branch = Callable[[_Arrays], _Arrays]
"""From the arrays that either branch reads to the leaves of the result."""


class _PullBack(NamedTuple):
    """A branch's backward pass, without its residuals."""

    tree: Any
    places: tuple[int, ...]
    """Where each residual is: among the arrays, the results and the slots, in that order."""


class _Kept(NamedTuple):
    flag: jax.Array
    results: _Arrays
    slots: _Arrays


def cond(
    flag: jax.Array,
    if_true: Callable[[], _Result],
    if_false: Callable[[], _Result],
    has_dropout: bool,
) -> _Result:
    traced = [jax.make_jaxpr(x, return_shape=True)() for x in (if_true, if_false)]
    arrays = list({id(x): x for program, _ in traced for x in program.consts}.values())
    branches = tuple(_as_branch(program, arrays) for program, _ in traced)
    results = (_in_view_of_remat if has_dropout else _cond)(branches, flag, arrays)
    return jax.tree.unflatten(jax.tree.structure(traced[0][1]), results)


def _as_branch(program: Any, arrays: _Arrays) -> _Branch:
    places = {id(x): at for at, x in enumerate(arrays)}
    own = [places[id(x)] for x in program.consts]
    # From JAX 0.12 a jaxpr holds its constants, and so tracers, unless this detaches them.
    jaxpr = program.jaxpr.replace(constvars=program.jaxpr.constvars)
    return lambda arrays: jax.core.eval_jaxpr(jaxpr, [arrays[at] for at in own])


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _cond(branches: tuple[_Branch, ...], flag: jax.Array, arrays: _Arrays) -> _Arrays:
    return jax.lax.cond(flag, *(partial(branch, arrays) for branch in branches))


def _cond_forward(branches: tuple[_Branch, ...], flag: jax.Array, arrays: _Arrays) -> Any:
    return _with_residuals(*_forward(branches, flag, arrays), arrays)


def _in_view_of_remat(branches: tuple[_Branch, ...], flag: jax.Array, arrays: _Arrays) -> _Arrays:
    """Inside a ``custom_vjp``, ``jax_remat3`` would run the kernel again, and draw another mask."""
    try:
        pull_backs, kept = _forward(branches, flag, jax.lax.stop_gradient(arrays))
    except UnsupportedError:  # There is no backward pass, which the caller may never ask for.
        return _cond(branches, flag, arrays)
    return _known(pull_backs, kept, arrays)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _known(pull_backs: tuple[_PullBack, ...], kept: _Kept, arrays: _Arrays) -> _Arrays:
    return kept.results


@standard_flags()
def _forward(
    branches: tuple[_Branch, ...], flag: jax.Array, arrays: _Arrays
) -> tuple[tuple[_PullBack, ...], _Kept]:
    slots: list[Any] = []
    passes = [_trace_forward(branch, arrays, slots) for branch in branches]

    def fill_slots(program: Any, pull_back: _PullBack) -> tuple[_Arrays, _Arrays]:
        found = jax.core.eval_jaxpr(program.jaxpr, program.consts, *arrays)
        count = len(found) - len(pull_back.places)
        own = dict(zip(pull_back.places, found[count:], strict=True))
        return found[:count], [
            own[at] if at in own else ad.instantiate_zeros(ad.Zero(aval))
            for at, aval in enumerate(slots, len(arrays) + count)
        ]

    found = jax.lax.cond(flag, *(partial(fill_slots, *x) for x in passes))
    return tuple(pull_back for _, pull_back in passes), _Kept(flag, *found)


def _trace_forward(branch: _Branch, arrays: _Arrays, slots: list[Any]) -> tuple[Any, _PullBack]:
    """The program gives the results and then the residuals. A residual that finds no free slot of
    its type adds that type to `slots`."""

    def with_pull_back(arrays: _Arrays) -> Any:
        def of_floats(floats: _Arrays) -> _Arrays:
            return branch([x if y is None else y for x, y in zip(arrays, floats, strict=True)])

        floats = [x if jnp.issubdtype(x.dtype, jnp.inexact) else None for x in arrays]
        return jax.vjp(of_floats, floats)

    program, (results, pull_back) = jax.make_jaxpr(with_pull_back, return_shape=True)(arrays)
    inputs, outputs = program.jaxpr.invars, program.jaxpr.outvars
    given, residuals = [*inputs, *outputs[: len(results)]], outputs[len(results) :]
    places = {id(x): at for at, x in enumerate(given)}
    for x in residuals:
        if id(x) not in places:
            alike = {at for at, aval in enumerate(slots, len(given)) if aval == x.aval}
            free = alike - set(places.values())
            places[id(x)] = min(free, default=len(given) + len(slots))
            if not free:
                slots.append(x.aval)
    own = tuple(places[id(x)] for x in residuals)
    return program, _PullBack(jax.tree.structure(pull_back), own)


def _with_residuals(pull_backs: tuple[_PullBack, ...], kept: _Kept, arrays: _Arrays) -> Any:
    found = [*arrays, *kept.results, *kept.slots]
    whole = [jax.tree.unflatten(x.tree, [found[at] for at in x.places]) for x in pull_backs]
    return kept.results, (kept.flag, whole)


@standard_flags()
def _backward(_: Any, residuals: Any, cotangents: _Arrays) -> tuple[None, _Arrays]:
    flag, pull_backs = residuals
    (gradients,) = jax.lax.cond(flag, *(partial(x, cotangents) for x in pull_backs))
    return None, gradients


_cond.defvjp(_cond_forward, _backward)
_known.defvjp(_with_residuals, _backward)
