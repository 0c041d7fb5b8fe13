"""Shapes to measure, and the packed rows and operands that they stand for."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

HEAD_SIZE = 128


class Shape(NamedTuple):
    """Causal attention in bfloat16, on full rows."""

    batch: int
    length: int
    heads: int
    kv_heads: int
    documents: int
    """In each row. Their lengths lie between a half and one and a half times the mean."""
    spare_slots: int = 0
    """By how many documents the limit exceeds what `check_segments` returns."""
    window: tuple | None = None
    head_size: int = HEAD_SIZE

    @property
    def limit(self):
        return self.documents + self.spare_slots

    def __str__(self):
        words = [f"{self.batch} x {self.length:,}", f"{self.heads}/{self.kv_heads}"]
        words.append(f"{self.documents} of {self.limit}" if self.spare_slots else f"{self.limit}")
        return ", ".join(words + ([f"window {self.window[0]}"] if self.window else []))


SHORT = Shape(batch=8, length=512, heads=8, kv_heads=8, documents=5)
LONG = Shape(batch=4, length=8192, heads=32, kv_heads=8, documents=13)


class Rows(NamedTuple):
    """Each field is in the one form that raw TransformerEngine reads right."""

    ids: np.ndarray
    positions: np.ndarray
    lengths: np.ndarray
    offsets: np.ndarray


def pack(shape):
    shares = np.random.default_rng(0).uniform(0.5, 1.5, (shape.batch, shape.documents)).cumsum(1)
    ends = np.rint(shares / shares[:, -1:] * shape.length).astype(int)
    sizes = np.diff(ends, prepend=0)
    assert sizes.min() > 0, f"{shape} has too many documents"
    ids = np.array([np.arange(1, shape.documents + 1).repeat(row) for row in sizes])
    positions = np.arange(shape.length) - np.take_along_axis(ends - sizes, ids - 1, axis=1)
    lengths = np.pad(sizes, ((0, 0), (0, shape.spare_slots)))
    offsets = np.pad(ends - sizes, ((0, 0), (0, shape.spare_slots + 1)), constant_values=-1)
    return Rows(*(field.astype(np.int32) for field in (ids, positions, lengths, offsets)))


def log_normal_ids(batch, length, mean):
    """Full rows of documents whose lengths are log-normal with this mean, as in web text."""
    lengths = np.random.default_rng(0).lognormal(np.log(mean) - 0.5, 1, (batch, length))
    ends = np.maximum(lengths.astype(int), 1).cumsum(axis=1)
    return np.int32([np.searchsorted(row, np.arange(length), side="right") + 1 for row in ends])


def useful_flops(shape, backward):
    """Two products forward and five backward, over the pairs that the mask leaves."""
    seen = pack(shape).positions.astype(np.int64) + 1
    pairs = np.minimum(seen, shape.window[0] + 1).sum() if shape.window else seen.sum()
    return int(pairs) * shape.heads * shape.head_size * 2 * (7 if backward else 2)


def specify(shape):
    """The shapes of the operands, and of the output's cotangent."""
    query, key = (
        jax.ShapeDtypeStruct((shape.batch, shape.length, heads, shape.head_size), jnp.bfloat16)
        for heads in (shape.heads, shape.kv_heads)
    )
    return dict(query=query, key=key, value=key), query


@partial(jax.jit, static_argnums=0)
def draw(shape):
    leaves, tree = jax.tree.flatten(specify(shape))
    return tree.unflatten(
        jax.random.normal(jax.random.key(seed), leaf.shape, leaf.dtype)
        for seed, leaf in enumerate(leaves)
    )
