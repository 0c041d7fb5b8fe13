"""A draw as a user's program, through te_compat's public names alone."""

import contextlib
from functools import partial
from unittest import mock

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import te_compat
import te_compat.flax
from harness.checks import PLACES
from tests.context import ORDERS
from tests.fuzz import problems
from tests.meshes import modern_context, shard_map

FLOATS = "query", "key", "value", "bias", "sinks", "scale"
_BY_QUERY = "query", "output", "lse", "d_output", "d_lse", "q_positions"
_BY_KEY = "key", "value", "kv_positions"
_BY_PAIR = "bias", "mask"


class Program:
    """Takes and returns arrays in the tokens' original order. If the ids, lengths and mask are
    traced, it is compiled once."""

    def __init__(self, s):
        self.s, self.parallel = s, None
        if s.strategy:
            order = ORDERS[s.order.removesuffix(" stripes")]
            self.parallel = te_compat.ContextParallel("c", s.ranks, strategy=s.strategy, **order)
        self.mesh = self._make_mesh() if s.mesh else None
        self.compiled = jax.jit(self._both_passes)

    def __call__(self, arrays):
        s = self.s
        inputs = self._permuted(arrays | self._described(arrays), "reorder")
        floats = {name: inputs[name] for name in FLOATS if name in inputs}
        cotangents = {name: inputs[f"d_{name}"] for name in ("output", "lse")[: 1 + s.lse]}
        others = {name: inputs[name] for name in self._described(arrays)}
        run = self._both_passes if s.transform == "eager" else self.compiled
        with contextlib.ExitStack() as stack:
            if s.gpu == "sm80" and s.implementation == "te":
                stack.enter_context(mock.patch(_CAPABILITY, return_value=80))
                stack.enter_context(mock.patch(_CHUNK, 128))  # So that short rows are halved.
            if s.transform == "x64":
                stack.callback(jax.config.update, "jax_enable_x64", jax.config.jax_enable_x64)
                jax.config.update("jax_enable_x64", True)
            floats, cotangents = self._placed(floats), self._placed(cotangents)
            if s.mesh in ("in context", "explicit", "partial shard_map"):
                stack.enter_context(modern_context(self.mesh))
            if s.traced:
                results = run(floats, cotangents, self._placed(others))
            else:
                run = partial(self._both_passes, others=others)
                results = (run if s.transform == "eager" else jax.jit(run))(floats, cotangents)
            results = {name: np.asarray(x).astype(np.float64) for name, x in results.items()}
        return self._permuted(results, "restore")

    def _described(self, arrays):
        """The arguments that have no gradient."""
        s, found = self.s, {}
        if s.is_dense:
            return {"mask": ~problems.allowed(arrays)}
        sides = ("kv",) if s.queries_in_a_cache else ("q", "kv")[: 1 + s.is_cross]
        for side in sides * bool(s.segments):
            documents = arrays[f"{side}_documents"]
            found[f"{side}_ids"], _ = problems.ids_of(s, documents)
            if s.segments == "descriptor with positions":
                earlier = np.tril(documents[:, :, None] == documents[:, None], -1)
                found[f"{side}_positions"] = earlier.sum(axis=2, dtype=np.int32) * (documents > 0)
        wanted = {
            "mask": s.mask,
            "q_end": s.lengths in ("both", "queries"),
            "kv_end": s.lengths in ("both", "keys"),
            **{name: name in arrays for name in PLACES},
        }
        return found | {name: arrays[name] for name in wanted if wanted[name]}

    def _permuted(self, arrays, direction):
        def permuted(name, array):
            if name.endswith("_ids") and self.s.segments == "descriptor with positions":
                name = name.replace("ids", "positions")
            q_axis = 1 if name in _BY_QUERY else 2 if name in _BY_PAIR else None
            kv_axis = 1 if name in _BY_KEY else 3 if name in _BY_PAIR else None
            for axis in q_axis, self.s.keys_are_dealt_out and kv_axis:
                if axis and array.shape[axis] > 1:
                    array = getattr(self.parallel, direction)(array, seq_dim=axis)
            return array

        return {name: permuted(name, x) for name, x in arrays.items()} if self.parallel else arrays

    def _make_mesh(self):
        s = self.s
        is_mapped = "shard_map" in s.mesh
        ranks = s.ranks if s.strategy else 1 + (s.sharded == "tokens" and not is_mapped)
        rows = 2 if "batch" in s.sharded and s.batch > 1 and ranks <= 4 else 1
        divides = s.heads[is_mapped] % 2 == 0
        # With uneven shards there is always such an axis. To the ids it is a spare one.
        wants_heads = ("heads" in s.sharded and divides) or s.uneven
        heads = 2 if wants_heads and ranks * rows <= 4 else 1
        devices = np.array(jax.devices()[: rows * ranks * heads]).reshape(rows, ranks, heads)
        if not hasattr(jax.sharding, "AxisType"):
            return Mesh(devices, ("b", "c", "h"))
        kind = jax.sharding.AxisType["Explicit" if s.mesh == "explicit" else "Auto"]
        return Mesh(devices, ("b", "c", "h"), axis_types=(kind,) * 3)

    def _spec(self, name, shape, axes="bch"):
        names = ("b", "h") if name in _BY_PAIR else ("h",) if name == "sinks" else ("b", "c", "h")
        return P(
            *(
                axis if axis in axes and size % self.mesh.shape[axis] == 0 else None
                for axis, size in zip(names, shape, strict=False)
            )
        )

    def _placed(self, arrays):
        def sharding(name, array):
            return self.mesh and NamedSharding(self.mesh, self._spec(name, array.shape))

        return {name: jax.device_put(x, sharding(name, x)) for name, x in arrays.items()}

    def _unevenly(self, arrays):
        """Shard every axis that has more than one element, whatever its size."""

        def constrained(name, array):
            sizes = [self.mesh.size if size > 1 else 1 for size in array.shape]
            sharding = NamedSharding(self.mesh, self._spec(name, sizes))
            return jax.lax.with_sharding_constraint(array, sharding)

        return {name: constrained(name, array) for name, array in arrays.items()}

    def _both_passes(self, floats, cotangents, others):
        if self.s.uneven and self.mesh:
            floats, cotangents = self._unevenly(floats), self._unevenly(cotangents)
            others = self._unevenly(others) if self.s.traced else others
        attend = self._transformed(self._mapped(self._attend, floats, others, cotangents))

        def split(floats):
            results = attend(floats, others)
            return {name: results.pop(name) for name in cotangents}, results

        results, pull_back, extras = jax.vjp(split, floats, has_aux=True)
        return results | extras | pull_back(cotangents)[0]

    def _mapped(self, attend, floats, others, results):
        if "shard_map" not in (self.s.mesh or ""):
            return attend
        axes = "bh" if self.s.mesh == "shard_map" else "b"
        *ins, outs = (
            {name: self._spec(name, x.shape, axes) for name, x in arrays.items()}
            for arrays in (floats, others, results)
        )
        some = {"axis_names": {"b"}} if axes == "b" else {}
        return shard_map(attend, mesh=self.mesh, in_specs=tuple(ins), out_specs=outs, **some)

    def _transformed(self, attend):
        def mapped(floats, others):
            twice = partial(jax.tree.map, lambda x: jax.numpy.stack([x, x]))
            if self.s.traced:
                return jax.vmap(attend)(twice(floats), twice(others))
            return jax.vmap(lambda floats: attend(floats, others))(twice(floats))

        def scanned(floats, others):
            return jax.lax.scan(lambda *_: (None, attend(floats, others)), None, length=2)[1]

        def with_remat(floats, others):
            policy = jax.checkpoint_policies.save_only_these_names(*["context"] * by_name)
            return jax.checkpoint(lambda floats: attend(floats, others), policy=policy)(floats)

        by_name = self.s.transform == "remat by name"
        if repeated := {"vmap": mapped, "scan": scanned}.get(self.s.transform):
            return lambda *arrays: jax.tree.map(lambda x: x[1], repeated(*arrays))
        return with_remat if "remat" in self.s.transform else attend

    def _attend(self, floats, others):
        s, segments = self.s, self._segments(others)
        if s.entry == "layer":
            return self._layer(floats, others["mask"] if s.is_dense else segments)
        options = dict(
            scale=s.scale,
            max_segments_per_seq=s.limit,
            pad_id=problems.ids_of(s, 0)[1] if s.segments == "ids" else None,
            is_causal=s.is_causal or None,
            causal_alignment=s.alignment,
            local_window_size=s.window,
            mask=others.get("mask"),
            query_seq_lengths=others.get("q_end"),
            key_value_seq_lengths=others.get("kv_end"),
            **{name: others.get(name) for name in PLACES},
            logits_soft_cap=s.soft_cap,
            dropout_rate=s.dropout,
            context_parallel=self.parallel,
            implementation=s.implementation,
        )
        options = {name: value for name, value in options.items() if value is not None} | floats
        if s.entry == "attention_fn":
            carries = s.mask is None and s.batch != s.q_length != 1 and not s.queries_in_a_cache
            options |= {"mask" if carries else "segments": segments, "broadcast_dropout": False}
            return {"output": te_compat.flax.attention_fn(dropout_rng=_KEY, **options)}
        extras = dict(return_residual=s.lse, return_max_logit=s.max_logit, dropout_key=_KEY)
        return self._named(te_compat.fused_attention(segments=segments, **options, **extras))

    def _segments(self, others):
        def sides(kind):
            found = [others[name] for name in (f"q_{kind}", f"kv_{kind}") if name in others]
            return tuple(found) if len(found) > 1 else next(iter(found), None)

        if self.s.segments in (None, "ids") or self.s.is_dense:
            return sides("ids")
        _, pad_id = problems.ids_of(self.s, 0)
        return te_compat.segment_descriptor(
            sides("ids"),
            sides("positions"),
            max_segments_per_seq=self.s.limit,
            context_parallel=self.parallel,
            **{} if pad_id is None else {"pad_id": pad_id},
        )

    def _layer(self, floats, segments):
        s = self.s
        kind = "padding_causal" + "_bottom_right" * (s.alignment == "bottom_right")
        layer = te_compat.flax.DotProductAttention(
            head_dim=s.head_sizes[0],
            num_attention_heads=s.heads[0],
            attention_dropout=s.dropout,
            attn_mask_type=kind if s.is_causal else "padding",
            scale_factor=s.scale,
            window_size=s.window and tuple(-1 if side is None else side for side in s.window),
            max_segments_per_seq=s.limit,
            softmax_type="learnable" if s.sinks else "vanilla",
            return_max_logit=s.max_logit,
            context_parallel=self.parallel,
            implementation=s.implementation,
        )
        stored = {"softmax_offset": floats["sinks"].reshape(1, -1, 1, 1)} if s.sinks else {}
        arrays = *(floats[name] for name in FLOATS[:3]), segments, floats.get("bias")
        variables = {"params": {"_FusedDotProductAttention_0": stored}}
        return self._named(layer.apply(variables, *arrays, rngs={"dropout": _KEY}))

    def _named(self, results):
        names = ["output"] + ["lse"] * self.s.lse + ["max_logit"] * self.s.max_logit
        return dict(zip(names, jax.tree.leaves(results), strict=True))


_CAPABILITY = "te_compat._src.te.bindings.compute_capability"
_CHUNK = "te_compat._src.te.polyfills.halved_rows.CHUNK"
_KEY = np.uint32([0, 1])
