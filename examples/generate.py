"""Train the decoder of train_decoder.py, then generate from a cache of keys and values.

python -m examples.generate        # takes the options of train_decoder.py
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from examples import train_decoder

PROMPTS = b"def ", b"    return self.", b"import "


def extend(size, attend, parameters, cache, tokens, ids, offset):
    """The logits after `tokens`, which stand in the cache from `offset` on, and the new cache."""
    written = []

    def over_cache(query, key, value, ids, **options):
        write = partial(jax.lax.dynamic_update_slice_in_dim, start_index=offset, axis=1)
        written.append(jax.tree.map(write, cache[len(written)], (key, value)))
        return attend(query, *written[-1], ids, query_offset=offset, **options)

    positions = offset + jnp.arange(tokens.shape[1])
    logits = train_decoder.logits_of(size, over_cache, parameters, tokens, ids, positions)
    return logits[:, -1], written


def generate(model, prompts, count, key=None):
    """``[prompts, count]`` bytes. With a random `key` they are sampled, and else the likeliest."""
    size, longest = model.size, max(map(len, prompts))
    tokens = np.int32([list(prompt.rjust(longest, b"\0")) for prompt in prompts])
    # The ids describe the whole cache. Prompts are padded on the left, so they end together.
    ids = np.arange(longest + count) >= np.c_[[longest - len(prompt) for prompt in prompts]]
    shape = *ids.shape, size.width // size.head_dim, size.head_dim
    cache = [
        (jnp.zeros(shape, "bfloat16"), jnp.zeros(shape, "bfloat16")) for _ in range(size.layers)
    ]
    step = jax.jit(partial(extend, size, model.attend), donate_argnums=1)

    offset, chosen = 0, []
    for at in range(count):
        logits, cache = step(model.parameters, cache, tokens, ids, offset)
        offset += tokens.shape[1]
        noise = 0 if key is None else jax.random.gumbel(jax.random.fold_in(key, at), logits.shape)
        tokens = (logits + noise).argmax(axis=1)[:, None]
        chosen.append(tokens)
    return np.concatenate(chosen, axis=1)


def main(arguments=None):
    model, _ = train_decoder.main(arguments)
    for prompt, tokens in zip(PROMPTS, generate(model, PROMPTS, 48), strict=True):
        print(prompt + bytes(tokens.tolist()))


if __name__ == "__main__":
    main()
