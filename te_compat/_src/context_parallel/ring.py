"""The ring: keys and values pass from rank to rank, and their gradients travel after them."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from te_compat._src.context_parallel import chunked_order
from te_compat._src.context_parallel.steps import InSteps, Step
from te_compat._src.jax_ext.partitioning import MeshAxes
from te_compat._src.te.buffers import Inputs
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.parts import Keys

_LONG_SHARE = 16_384


class Ring(InSteps):
    """Each step takes the keys one hop further."""

    polyfills = (chunked_order.POLYFILL,)

    def __str__(self) -> str:
        return "ring"

    def lacks(self, call: KernelCall) -> dict[str, Any]:
        over_chunks = call.band.has_window and self.order.kind != "striped"
        return super().lacks(call) | {"a window over chunks of the row": over_chunks}

    def prefers_chunks(self, call: KernelCall) -> bool:
        """Over chunks, short documents leave most steps with nothing to do. Checking for that
        costs as much as it saves, unless a rank's share is long."""
        return self.ranks >= 4 and call.q_length // self.ranks >= _LONG_SHARE

    def over_chunks(self, call: KernelCall) -> list[Step]:
        own, others = (
            self.on_rank(call).with_band(aligned=True),
            self.on_rank(call).with_band(right=None),
        )
        skips = self.order.kind != "striped" and self.prefers_chunks(call)
        later = (Step(others, hops, is_often_empty=skips) for hops in range(1, self.ranks))
        return [Step(own, 0), *later]

    def keys_of_steps(self, call: KernelCall, inputs: Inputs, over: MeshAxes) -> list[Keys]:
        keys = [Keys(inputs.key, inputs.value)]
        for _ in self.steps(call)[1:]:
            keys.append(self._pass_on(keys[-1], 1, over))
        return keys

    def key_gradients(
        self, call: KernelCall, inputs: Inputs, over: MeshAxes, of_parts: list[Keys]
    ) -> Keys:
        gradients, *later = of_parts
        for own in later:
            gradients = jax.tree.map(jnp.add, self._pass_on(gradients, 1, over), own)
        return self._pass_on(gradients, -len(later), over)

    def _pass_on(self, keys: Keys, hops: int, over: MeshAxes) -> Keys:
        if not (over and hops):
            return jax.tree.map(lambda array: jnp.roll(array, hops, axis=1), keys)
        pairs = [(rank, (rank + hops) % self.ranks) for rank in range(self.ranks)]
        return lax.ppermute(keys, over, pairs)
