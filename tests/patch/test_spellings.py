"""The patch takes every spelling in the audit's API data, which is read from all the wheels."""

import ast
import enum
import functools
import inspect

import pytest

from te_compat._src.audit.api import facts, keys, signatures
from te_compat._src.patch import descriptor, helpers, layer, names, spellings

RELEASES = [facts.Release(index) for index in range(len(facts.VERSIONS))]
MODULE = "jax.attention"
Member = enum.Enum("Member", "ONE TWO THREE FOUR FIVE SIX")
FLAGS = "is_training", "context_parallel_causal_load_balanced", "return_max_logit", "is_thd"
RENAMED = {"mask": "sequence_descriptor", "head_dim": "head_dim_qk"}


def spellings_of(key):
    found = {tuple(fact.parameters or ()): fact for x in RELEASES if (fact := x.fact(key))}
    return [signatures.of(fact) for fact in found.values()]


def value_for(name, at):
    """A value of the type that TransformerEngine documents for this parameter."""
    if name.endswith(("_type", "strategy", "_format", "_layout")):
        return list(Member)[at % 6]
    if name in FLAGS or name.startswith(("is_", "bottom_")):
        return bool(at % 2)
    if name.startswith("score_mod"):
        return None
    if name.endswith(("_axis", "_name", "_dtype")):
        return name
    if name.endswith(("_factor", "_probability")):
        return at / 100
    if name == "window_size":
        return at, 0
    is_count = any(x in name for x in ("size", "_dim", "heads", "seqlen", "segments_", "batch"))
    return at + 1 if is_count else object()


def spy_on(function, unserved=()):
    @functools.wraps(function)
    def spy(**given):
        inspect.signature(function).bind(**given)
        return given

    return spellings.served_by(spy, None, unserved)


@pytest.mark.parametrize("function", names.FUNCTIONS, ids=lambda function: function.__name__)
def test_each_argument_of_each_release_arrives_under_its_name(function):
    serve = spy_on(function, spellings.SCORE_MOD * (function.__name__ == "fused_attn"))
    found = spellings_of(f"{MODULE}:{function.__name__}")
    assert found
    for signature in found:
        values = {name: value_for(name, at) for at, name in enumerate(signature.defaults)}
        for count in range(len(signature.positions) + 1):
            by_position = signature.positions[:count]
            for rest in signature.required, signature.defaults:
                keywords = {name: values[name] for name in rest if name not in by_position}
                got = serve(*map(values.get, by_position), **keywords)
                if "is_context_parallel" in by_position:  # The gate tells them apart by head_dim_v.
                    got["is_context_parallel"] = got.pop("return_max_logit")
                given = (x for x in (*by_position, *keywords) if x not in spellings.SCORE_MOD)
                assert got == {RENAMED.get(name, name): values[name] for name in given}


def test_the_functions_have_the_defaults_of_each_release():
    others = {("is_fused_attn_kernel_available", "max_segments_per_seq")}  # Unknown before 2.20.
    for function in names.FUNCTIONS:
        ours = inspect.signature(function).parameters
        for signature in spellings_of(f"{MODULE}:{function.__name__}"):
            for name, text in signature.defaults.items():
                if text and name in ours and (function.__name__, name) not in others:
                    text = text.replace("CPStrategy.DEFAULT", "'default'")
                    assert ours[name].default == ast.literal_eval(text), (function, name)


def test_the_factory_and_the_window_take_the_parameters_of_each_release():
    def parameters(function):
        return list(inspect.signature(function).parameters)

    factory = parameters(descriptor.from_segment_ids_and_pos)[1:]
    for signature in spellings_of(keys.DESCRIPTOR):
        assert list(signature.defaults) == factory[: len(signature.defaults)]
    forms = [parameters(helpers._window_by_lengths), parameters(helpers._window_by_positions)]
    for signature in spellings_of(f"{MODULE}:make_swa_mask"):
        assert list(signature.defaults) in [form[: len(signature.defaults)] for form in forms]


def test_the_layer_has_every_field_with_its_default():
    oldest, *later = spellings_of(keys.DOT_PRODUCT_ATTENTION)
    assert oldest.defaults.keys() <= layer.SERVED_FIELDS
    for signature in later:
        for name in signature.defaults.keys() - oldest.defaults.keys():
            assert layer.NEWER_FIELDS[name] == ast.literal_eval(signature.defaults[name])


def test_every_changed_default_of_a_layer_is_kept():
    layers = {
        x for name in facts.names_in("jax.flax") for y in RELEASES for x in y.definitions(name)
    }
    changed = set()
    for key in layers:
        found = [signature.defaults for signature in spellings_of(key)]
        for name in {name for defaults in found for name in defaults}:
            if len({defaults[name] for defaults in found if name in defaults}) > 1:
                changed.add((key, name))
    # The first has no effect under the patch, and the second has none before it changed.
    changed -= {(keys.DOT_PRODUCT_ATTENTION, "dtype")}
    changed -= {(key, "transpose_batch_sequence") for key in keys.DENSE_LAYERS}
    assert changed == {(key, x) for key, fields in keys.CHANGED_DEFAULTS.items() for x in fields}


def test_a_call_that_no_release_takes_is_refused():
    serve = spy_on(helpers.reorder_causal_load_balancing)
    with pytest.raises(TypeError, match="positional argument 6"):
        serve("x", Member.ONE, 2, 1, 1, 1)
    with pytest.raises(TypeError, match="multiple values for argument 'cp_size'"):
        serve("x", 2, cp_size=2)
    with pytest.raises(TypeError, match="stripes"):
        serve("x", 2, stripes=2)


def test_a_parameter_of_a_later_release_goes_to_that_release_if_it_is_used(caplog):
    def ours(*, x, window_size=None):
        return "ours"

    def theirs(x, window_size=None, paged=False):
        return "theirs"

    serve = spellings.served_by(ours, theirs)
    with caplog.at_level("INFO", "te_compat"):
        assert [serve(1), serve(1, paged=False), serve(1, None, False)] == ["ours"] * 3
        assert not caplog.text
        assert [serve(1, paged=True), serve(1, None, True)] == ["theirs"] * 2
    assert "own code, because te_compat does not serve paged" in caplog.text


@pytest.mark.te
@pytest.mark.smoke
def test_every_public_name_of_every_release_is_there(te):
    def public(owner):
        for name in (name for name in facts.names_in(owner) if name[0] != "_"):
            key = f"{owner}{'.' if ':' in owner else ':'}{name}"
            kinds = {fact.kind for release in RELEASES if (fact := release.fact(key))}
            if kinds & {"function", "class", "enum", "member", "method"}:
                yield key.partition(":")[2]
                yield from public(key)

    def has(path):
        return functools.reduce(lambda x, name: getattr(x, name, None), path.split("."), te)

    wanted = list(public(MODULE))
    assert {"fused_attn", "QKVLayout.to_separate", "ReorderStrategy.Striped"} < set(wanted)
    # Only TransformerEngine's own kernel calls use this method.
    assert {x for x in wanted if not has(x)} <= {"SequenceDescriptor.get_seqlens_and_offsets"}
