"""Problems under context parallelism, on CPU meshes or with all ranks on one device."""

import re

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from harness import checks, gaps
from harness.checks import Shape
from te_compat import ContextParallel

LIMIT = 5
SHAPE = Shape(batch=4, q_length=48, heads=2, qk_dim=16)
CAUSAL = dict(is_causal=True, max_segments_per_seq=LIMIT)
ORDERS = dict(
    striped={},
    mirrored=dict(layout="bshd"),
    contiguous=dict(load_balanced=False),
    wide=dict(stripe_size=2),
)
TOKENS = P("data", "context")


def split(strategy="ring", size=2, order="striped"):
    return ContextParallel("context", size, strategy=strategy, **ORDERS[order])


def make_mesh(size, **options):
    """The devices that the context axis leaves over go to the batch."""
    devices = np.array(jax.devices("cpu")[: min(2 * size, 8)]).reshape(-1, size)
    return Mesh(devices, ("data", "context"), **options)


def uses(cp, options, length):
    if cp.strategy == "all_to_all":
        return ""
    chunked = cp.layout == "bshd" or not cp.load_balanced or cp.stripe_size > 1
    windowed = "local_window_size" in options
    words = {
        "window": windowed,
        "bottom-right": cp.strategy == "all_gather" and chunked and options.get("is_causal"),
        "untiled": length // cp.size % 64,
    }
    return " ".join(["steps", *filter(words.get, words)])


def _both_axes(permute, arrays, name):
    if name not in arrays:
        return arrays
    return arrays | {name: permute(permute(arrays[name], seq_dim=2), seq_dim=3)}


class Problem:
    """One compiled call, to be tried on any number of packings."""

    def __init__(
        self, implementation, cp, options, mesh=None, shape=SHAPE, wrap=lambda f: f, spec=TOKENS
    ):
        self.implementation, self.cp, self.options = implementation, cp, options
        self.operands, self.d_output = shape.draw()
        tokens = {name: cp.reorder(self.operands[name]) for name in ("query", "key", "value")}
        tokens, d_output = jax.device_put(
            (tokens, cp.reorder(self.d_output)), mesh and NamedSharding(mesh, spec)
        )
        others = {name: self.operands[name] for name in shape.extras}
        self.arrays = tokens | _both_axes(cp.reorder, others, "bias"), d_output
        options = _both_axes(cp.reorder, options, "mask")
        self.attend = wrap(checks.attention(implementation, context_parallel=cp, **options))
        self.shape, self.program = shape, None

    def run(self, segments):
        operands, d_output = self.arrays
        backward = checks.has_backward(self.implementation)
        self.program = self.program or checks.compiled(
            self.implementation,
            checks.both_passes(self.attend, backward),
            *(operands, segments, d_output),
            backward=backward,
        )
        got = self.program(operands, segments, d_output)
        got = _both_axes(self.cp.restore, jax.tree.map(np.asarray, got), "bias")
        by_token = got.keys() - {"bias", "sinks", "max_logit"}
        return got | {name: self.cp.restore(got[name]) for name in by_token}

    def check(self, seeds, describe=lambda ids: ids):
        """Right on `seeds` batches; or refused for the reason of a gap, which is returned."""
        for seed in range(seeds):
            draw = checks.random_pairs if self.shape.kv_length else checks.random_ids
            ids = draw(np.random.default_rng(seed), self.shape, LIMIT)
            needs = uses(self.cp, self.options, self.shape.q_length)
            if gap := gaps.refusal(self.implementation, needs, lambda x=ids: self.run(describe(x))):
                return gap
            want = checks.expected(self.operands, self.d_output, ids, **self.options)
            checks.assert_right(self.run(describe(ids)), *want)
        return None

    def collectives(self):
        """Those that move tensors, as opposed to ids or one number for each head."""
        moves = r"(?:f32|bf16)\[\d+,[^=]* (all-gather|all-to-all|collective-permute)(?:-start)?\("
        return set(re.findall(moves, self.program.as_text()))
