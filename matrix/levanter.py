"""Levanter's attention on TransformerEngine, held against its own plain attention.

A program for `te-compat run`. `nox -s levanter -- PATH` runs it with and without the patch.
"""

import sys
from types import ModuleType

from te_compat import detect
from te_compat._src.testing.releases import JAX_0_6, Stack

STACK = Stack(
    "levanter", (*JAX_0_6.requirements, "haliax==1.4.dev404", "equinox", "draccus", "jaxtyping")
)
"""What the attention of Levanter 9263f81e imports."""
_SAYS_WHY = "TransformerEngine ignores the mask"


def cases(attention, batch, tokens):
    import haliax
    import jax.numpy as jnp

    ids = haliax.named(jnp.arange(tokens.size) // jnp.array([[50], [70]]), (batch, tokens))
    causal = attention.AttentionMask.causal
    return {
        "no mask": None,
        "causal": causal(),
        "packed": causal().with_segment_ids(ids, ids.rename({tokens.name: "key_position"})),
        "window": causal(sliding_window=16),
    }


def main(source):
    import haliax
    import jax

    # Its packages import all of Levanter's training stack, of which attention needs nothing.
    for name in "levanter", "levanter.inference", "levanter.layers":
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [f"{source}/{name.replace('.', '/')}"]
    from levanter.layers import attention

    batch, tokens, heads, size = haliax.make_axes(batch=2, position=128, heads=4, head_size=64)
    keys = tokens.alias("key_position")
    query, key, value = (
        haliax.random.normal(jax.random.key(seed), (batch, axis, heads, size)).astype("bfloat16")
        for seed, axis in enumerate((tokens, keys, keys))
    )

    def attend(backend, mask):
        def run(mask):
            options = dict(mask=mask, attn_backend=attention.AttentionBackend[backend])
            output = attention.dot_product_attention(
                tokens, keys, size, query, key, value, **options
            )
            return output.rearrange(query.axes).array.astype("float32")

        return jax.block_until_ready(jax.jit(run)(mask))

    status = 0
    for name, mask in cases(attention, batch, tokens).items():
        try:
            error = float(abs(attend("NVTE", mask) - attend("VANILLA", mask)).max())
            is_fine, seen = error < 0.05, f"off by {error:.3f}"
        except Exception as failure:
            is_fine = _SAYS_WHY in str(failure)
            seen = f"raised: {_SAYS_WHY if is_fine else str(failure).splitlines()[0][:120]}"
        print(f"{detect().version} {name}: {'fine' if is_fine else 'WRONG'}, {seen}", flush=True)
        status |= not is_fine
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
