"""The all-gather: every rank gets all keys and values, and their gradients are scattered back."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from te_compat._src.context_parallel import chunked_order
from te_compat._src.context_parallel.steps import InSteps, Step
from te_compat._src.jax_ext.partitioning import MeshAxes
from te_compat._src.te.buffers import Inputs
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.parts import Keys

_FEWEST_TOKENS = 256
"""With fewer tokens on a rank, dealing them out again is not worth its latency."""


class AllGather(InSteps):
    polyfills = (chunked_order.POLYFILL,)

    def __str__(self) -> str:
        return "all-gather"

    def prefers_chunks(self, call: KernelCall) -> bool:
        return self.ranks >= 4 and call.q_length // self.ranks >= _FEWEST_TOKENS

    def over_chunks(self, call: KernelCall) -> list[Step]:
        whole_row = replace(self.on_rank(call), kv_length=call.kv_length)
        if not call.band.causal:
            return [Step(whole_row, None)]
        # A rank's early chunk lies in the first half of the row, and sees no key beyond it. With
        # two ranks that half would be as long as the queries, which release 2.1 misaligns.
        half = call.kv_length // 2 if self.ranks > 2 else call.kv_length
        lengths = [half] * (self.order.kind == "mirrored") + [call.kv_length]
        calls = (replace(whole_row, kv_length=n).with_band(bottom_right=True) for n in lengths)
        return [Step(own, None, chunk) for chunk, own in enumerate(calls)]

    def keys_of_steps(self, call: KernelCall, inputs: Inputs, over: MeshAxes) -> list[Keys]:
        keys = Keys(inputs.key, inputs.value)
        gathered = lax.all_gather(keys, over, axis=1, tiled=True) if over else keys
        return self._share_out(call, inputs, gathered)

    def key_gradients(
        self, call: KernelCall, inputs: Inputs, over: MeshAxes, of_parts: list[Keys]
    ) -> Keys:
        def as_gathered(array: jax.Array) -> jax.Array:
            return jnp.zeros((len(array), self.ranks, *array.shape[2:]), jnp.float32)

        like = Keys(as_gathered(inputs.key), as_gathered(inputs.value))
        _, transpose = jax.vjp(partial(self._share_out, call, inputs), like)
        (summed,) = transpose(of_parts)
        return lax.psum_scatter(summed, over, scatter_dimension=1, tiled=True) if over else summed

    def _share_out(self, call: KernelCall, inputs: Inputs, gathered: Keys) -> list[Keys]:
        """From the keys of all ranks to those of each step."""
        steps, rank = self.steps(call), inputs.rank
        assert rank is not None

        def whole_row(array: jax.Array) -> jax.Array:
            row = self.order.restore(array.reshape(len(array), -1, *array.shape[3:]))
            return row[:, None].repeat(rank.shape[1], axis=1)

        if steps[0].hops is None:
            key, value = whole_row(gathered.key), whole_row(gathered.value)
            lengths = [step.call.kv_length for step in steps]
            return [Keys(key[:, :, :length], value[:, :, :length]) for length in lengths]
        # One gather serves all steps, so that its transpose is one scatter.
        sources = (rank[0] - jnp.arange(len(steps), dtype=jnp.int32)[:, None]) % self.ranks
        key, value = gathered.key[:, sources], gathered.value[:, sources]
        return [Keys(key[:, at], value[:, at]) for at in range(len(steps))]
