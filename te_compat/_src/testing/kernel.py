"""A model of the fused kernel, lowered in place of TransformerEngine's two inner primitives.

The contract: for each slot i, document i covers `offset[i]` to `offset[i] + length[i]` of the
flattened batch. The model is strict. A buffer of the wrong size or dtype raises. Spans that overlap
or leave the buffer make every result NaN, since a partitioned program cannot call the host. Memory
that the real kernel leaves unwritten holds `UNWRITTEN`, or NaN among the statistics. Known faults
of a release are kept.
"""

import inspect
import itertools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

UNWRITTEN = 77.0

# The real library counts its calls on the host, and mixes the count into the dropout mask.
_calls = itertools.count()


def register(module, machine):
    """Give the primitives of `cpp_extensions.attention` a lowering for the CPU."""
    for owner, model in (
        (module.FusedAttnFwdPrimitive, _forward),
        (module.FusedAttnBwdPrimitive, _backward),
    ):
        mlir.register_lowering(owner.inner_primitive, _rule(owner, model, machine), platform="cpu")


def _rule(owner, model, machine):
    names = [name.lstrip("_") for name in inspect.signature(owner.lowering).parameters][1:]

    def lower(context, *values, **parameters):
        config = parameters.get("config") or SimpleNamespace(**parameters)
        results = context.avals_out

        def run(*arrays):
            buffers = SimpleNamespace(**dict(zip(names, arrays, strict=False)))
            with jax.named_scope(owner.name):  # What tests look for in a compiled program.
                call = _Call(buffers, config, machine)
                arrays = model(call, results)
                return [
                    jnp.where(call.is_valid, array, jnp.nan).astype(result.dtype)
                    if jnp.issubdtype(result.dtype, jnp.floating)
                    else jnp.broadcast_to(array, result.shape).astype(result.dtype)
                    for array, result in zip(arrays, results, strict=True)
                ]

        return mlir.lower_fun(run, multiple_results=True)(context, *values)

    return lower


def _expect(name, buffer, dtype, size, *, or_more=False):
    assert buffer.dtype == dtype, f"{name} must be {jnp.dtype(dtype)}, not {buffer.dtype}"
    fits = buffer.size >= size if or_more else buffer.size == size
    assert fits, f"{name} must hold {size} values, not {buffer.size}"


class _Call:
    """Tensors are float32 [batch, heads, length, size]; `visible` is [batch, 1, q, kv].

    A packed batch is one long row, as it is for the kernel.
    """

    def __init__(self, buffers, config, machine):
        self.buffers, self.config, self.machine = buffers, config, machine
        self.layout = config.qkv_layout.name.removeprefix("NVTE_")
        self.packed = self.layout.startswith("T")
        self.mask = config.attn_mask_type.name
        self.has_bias = "NO_BIAS" not in config.attn_bias_type.name
        self.has_sinks = hasattr(config, "softmax_type") and "VANILLA" not in str(
            config.softmax_type.name
        )
        self.dropout = config.dropout_probability * config.is_training

        query, key, value = buffers.q, buffers.k, buffers.v
        if "3HD" in self.layout:
            query, key, value = (query[:, :, at] for at in range(3))
        elif "2HD" in self.layout:
            key, value = (key[:, :, at] for at in range(2))
        assert query.ndim == 4 and query.dtype in (jnp.float16, jnp.bfloat16)
        self.shapes = query.shape, key.shape, value.shape
        self.batch, self.length, self.heads, _ = query.shape
        self.group = self.heads // key.shape[2]
        self.query = self.inward(query)
        self.key, self.value = (self.inward(x).repeat(self.group, axis=1) for x in (key, value))
        self.slots = self.batch * (config.max_segments_per_seq if self.packed else 1)
        self._find_visible(key.shape[1])

    def inward(self, tensor):
        tensor = tensor.reshape(1, -1, *tensor.shape[2:]) if self.packed else tensor
        return tensor.swapaxes(1, 2).astype(jnp.float32)

    def outward(self, tensor, shape, real):
        tensor = jnp.where(real[:, None, :, None], tensor, 0 if self.packed else UNWRITTEN)
        return tensor.swapaxes(1, 2).reshape(shape)

    def _side(self, name, cumulative, offsets, length):
        """For each token: whether it is in a document, its slot, position and document length."""
        rows = self.batch
        if not self.packed:
            lengths = jnp.full(rows, length)
            if "PADDING" in self.mask:
                _expect(f"{name} lengths", cumulative, jnp.int32, rows + 1)
                lengths = jnp.diff(cumulative)
            position = jnp.broadcast_to(jnp.arange(length), (rows, length))
            size = jnp.broadcast_to(lengths[:, None], position.shape)
            return position < size, 0 * position, position, size, (lengths <= length).all()
        _expect(f"{name} lengths", cumulative, jnp.int32, self.slots + 1, or_more=True)
        _expect(f"{name} offsets", offsets, jnp.int32, self.slots + 1, or_more=True)
        lengths, starts = jnp.diff(cumulative)[: self.slots], offsets.reshape(-1)[: self.slots]
        position = jnp.arange(rows * length)[:, None] - starts
        inside = (position >= 0) & (position < lengths)
        slot = inside.argmax(axis=1)
        valid = (inside.sum(axis=1) <= 1).all() & (inside.sum(axis=0) == lengths).all()
        fields = inside.any(axis=1), slot, jnp.arange(rows * length) - starts[slot], lengths[slot]
        return *(field[None] for field in fields), valid

    def _find_visible(self, kv_length):
        b, machine = self.buffers, self.machine
        q = self._side("query", b.q_cu_seqlen, b.q_seq_offsets, self.length)
        kv = self._side("key", b.kv_cu_seqlen, b.k_seq_offsets, kv_length)
        self.is_valid = q[4] & kv[4]
        self.q_real, self.q_slot, self.q_position = q[:3]
        self.kv_real = kv[0]
        q_real, q_slot, q_position, q_size = (x[:, :, None] for x in q[:4])
        kv_real, kv_slot, kv_position, kv_size = (x[:, None] for x in kv[:4])

        ahead = kv_position - q_position
        if "BOTTOM_RIGHT" in self.mask and (machine.since("2.2") or self.length != kv_length):
            ahead -= kv_size - q_size
        left, right = getattr(self.config, "cp_striped_window_size", None) or getattr(
            self.config, "window_size", (-1, -1)
        )
        visible = q_real & kv_real & (q_slot == kv_slot)
        if "CAUSAL" in self.mask:
            visible &= ahead <= 0
        if left >= 0:
            visible &= ahead >= -left
        if right >= 0 and machine.since("2.12"):
            visible &= ahead <= right
        self.visible = visible[:, None]

    def logits(self):
        logits = self.query @ self.key.swapaxes(2, 3) * self.config.scaling_factor
        if self.has_bias:
            assert self.buffers.bias.shape[2:] == logits.shape[2:], "bias must cover q and kv"
            logits += self.buffers.bias.astype(jnp.float32)
        return jnp.where(self.visible, logits, -jnp.inf)

    def sinks(self):
        if not self.has_sinks:
            return -jnp.inf
        _expect("softmax_offset", self.buffers.softmax_offset, jnp.float32, self.heads)
        return self.buffers.softmax_offset[..., 0]

    def kept(self, state, shape):
        if not self.dropout:
            return 1.0
        key = jax.random.fold_in(jax.random.wrap_key_data(state[:2], impl="threefry2x32"), state[2])
        return (jax.random.uniform(key, shape, jnp.float32) >= self.dropout) / (1 - self.dropout)

    def stats_index(self):
        """Where the kernel keeps each [batch, heads, q] statistic, and the buffer's size."""
        head = jnp.arange(self.heads)[:, None]
        token = jnp.arange(self.q_real.shape[1])
        size = self.batch * self.heads * self.length
        if not self.packed:
            return jnp.arange(size).reshape(self.batch, self.heads, self.length), size
        if self.machine.since("1.13") and self.machine.cudnn >= (9, 6):
            return (token * self.heads + head)[None], size
        size = self.slots * self.heads * self.length
        index = (self.q_slot * self.heads + head) * self.length + self.q_position
        return jnp.where(self.q_real, index, size)[None], size


def _forward(call, results):
    _expect("seed", call.buffers.seed, jnp.uint32, 2, or_more=True)
    count = next(_calls) if call.dropout else 0
    state = jnp.concatenate([call.buffers.seed.reshape(-1)[:2], jnp.uint32([count, 0])])
    logits = call.logits()
    stats = jnp.logaddexp(jax.nn.logsumexp(logits, axis=3), call.sinks())
    weights = jnp.where(call.visible, jnp.exp(logits - stats[..., None]), 0)
    output = (weights * call.kept(state, weights.shape)) @ call.value
    # What a query without any key gets depends on cuDNN's version, so nothing is promised.
    output = jnp.where(call.visible.any(axis=3, keepdims=True), output, UNWRITTEN)
    output = call.outward(output, results[0].shape, call.q_real)

    index, size = call.stats_index()
    _expect("softmax statistics", results[1], jnp.float32, size)
    # From 2.2 the extension fills the buffer for packed input beforehand.
    before = -1e29 if call.packed and call.machine.since("2.2") else jnp.nan
    stats = jnp.where(call.q_real[:, None], stats, before)
    stats = jnp.full(size, before, jnp.float32).at[index].set(stats, mode="drop")
    unused = [jnp.full(result.shape, UNWRITTEN) for result in results[2:-2]]
    return output, stats.reshape(results[1].shape), *unused, state, 0


def _backward(call, results):
    buffers = call.buffers
    if call.dropout and call.length % 128 and "PADDING" not in call.mask:
        call.is_valid &= call.machine.release.release[:2] != (2, 9)  # It can read out of bounds.
    index, size = call.stats_index()
    _expect("softmax statistics", buffers.softmax_aux, jnp.float32, size)
    _expect("random state", buffers.rng_state, jnp.uint32, 4, or_more=True)
    stats = buffers.softmax_aux.reshape(-1).at[index].get(mode="clip")
    weights = jnp.where(call.visible, jnp.exp(call.logits() - stats[..., None]), 0)
    kept = call.kept(buffers.rng_state.reshape(-1), weights.shape)
    real = call.q_real[:, None, :, None]
    output, d_output = (
        jnp.where(real, call.inward(x), 0) for x in (buffers.output, buffers.doutput)
    )
    overlap = (output * d_output).sum(axis=3, keepdims=True)
    d_logits = weights * (d_output @ call.value.swapaxes(2, 3) * kept - overlap)

    def shared(gradient):
        return gradient.reshape(len(gradient), -1, call.group, *gradient.shape[2:]).sum(axis=2)

    scaled = d_logits * call.config.scaling_factor
    gradients = (
        scaled @ call.key,
        shared(scaled.swapaxes(2, 3) @ call.query),
        shared((weights * kept).swapaxes(2, 3) @ d_output),
    )
    reals = call.q_real, call.kv_real, call.kv_real
    gradients = list(map(call.outward, gradients, call.shapes, reals))
    extra = [jnp.full(result.shape, UNWRITTEN) for result in results[:-1]]
    if "3HD" in call.layout:
        gradients = [jnp.stack(gradients, axis=2), *extra[1:3]]
    elif "2HD" in call.layout:
        gradients = [gradients[0], jnp.stack(gradients[1:], axis=2), extra[2]]

    shape = buffers.bias.shape
    if call.has_bias and (shape[:2] == (1, call.heads) or call.machine.since("2.13")):
        unscaled = scaled / call.config.scaling_factor
        extra[3] = unscaled.sum(axis=[at for at in (0, 1) if shape[at] == 1]).reshape(shape)
    if call.has_sinks:
        # The extension always reserves a place for the bias, which the library takes for the sinks
        # if there is no bias. On the GPU that empty buffer reads as zeros.
        share = jnp.where(real[..., 0], jnp.exp(call.sinks() * call.has_bias - stats), 0)
        extra[4] = -(share * overlap[..., 0]).sum(axis=(0, 2)).reshape(results[4].shape)
    return *gradients, *extra[3:], 0
