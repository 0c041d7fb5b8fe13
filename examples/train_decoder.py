"""Train a small byte-level decoder on packed documents, with te_compat as its attention.

    pip install . optax tqdm
    python examples/train_decoder.py                  # half a minute on a CPU
    python examples/train_decoder.py --size full --text path/to/folder

A document is a paragraph of a text file. By default the text is Python's standard library.
generate.py and grpo.py go on from here.
"""

import argparse
import re
import sysconfig
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

from te_compat import TECompatError, check_segments, fused_attention


class Size(NamedTuple):
    width: int
    mlp: int
    layers: int
    head_dim: int
    length: int
    batch: int
    steps: int
    learning_rate: float
    sinks: bool = False
    window: int | None = None
    """How many tokens a query sees, itself included."""


SIZES = {
    "tiny": Size(128, 256, 2, 64, length=256, batch=2, steps=200, learning_rate=3e-3),
    "full": Size(1024, 4096, 8, 128, length=512, batch=8, steps=5000, learning_rate=3e-5),
}
BYTES = 256
LEFT_OUT = ("encodings", "pydoc_data", "site-packages", "test")  # Tables, or not always there.


def decode(raw):
    try:
        return raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")  # What older Windows programs write.


def read_documents(folder=None):
    """The paragraphs of every text file under `folder`, as UTF-8, in a fixed order."""
    if folder is None:
        library = Path(sysconfig.get_path("stdlib"))
        paths = [*library.glob("*.py"), *library.glob("*/*.py")]
        paths = [p for p in paths if p.parent.name not in LEFT_OUT]
    else:
        paths = [p for p in folder.rglob("*") if p.is_file()]
        paths = [p for p in paths if not any(x[0] == "." for x in p.relative_to(folder).parts)]
    for path in sorted(paths):
        text = decode(path.read_bytes())
        if "\0" in text:
            print(f"Left out {path}: it is not text.")
            continue
        for paragraph in re.split(r"\n\s*\n", "\n".join(text.splitlines())):
            if paragraph.strip():
                yield paragraph.encode()


def pack(documents, length):
    """Rows of tokens, and of ids: each document's number, and 0 at padding."""
    pieces = (text[at : at + length] for text in documents for at in range(0, len(text), length))
    tokens, ids, used = [], [], length
    for number, piece in enumerate(pieces, 1):
        if used + len(piece) > length:
            tokens.append(np.zeros(length, np.int32))
            ids.append(np.zeros(length, np.int32))
            used = 0
        tokens[-1][used : used + len(piece)] = np.frombuffer(piece, np.uint8)
        ids[-1][used : used + len(piece)] = number
        used += len(piece)
    return np.array(tokens), np.array(ids)


def initialise(size, key):
    keys = iter(jax.random.split(key, 2 + 6 * size.layers))

    def matrix(inputs, outputs):
        return jax.random.normal(next(keys), (inputs, outputs)) * inputs**-0.5

    def layer():
        attention = {name: matrix(size.width, size.width) for name in ("q", "k", "v", "out")}
        if size.sinks:
            attention["sinks"] = jnp.linspace(-1, 3, size.width // size.head_dim)
        return attention | dict(up=matrix(size.width, size.mlp), down=matrix(size.mlp, size.width))

    return {
        "embedding": jax.random.normal(next(keys), (BYTES, size.width)),
        "layers": [layer() for _ in range(size.layers)],
        "head": matrix(size.width, BYTES),
    }


def normalise(x):
    x = x.astype(jnp.float32)
    return (x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)).astype(jnp.bfloat16)


def rotate(x, positions):
    """Rotary positions. They are relative, so they need not restart with each document."""
    angle = positions[..., None, None] * 10_000 ** -jnp.linspace(0, 1, x.shape[3] // 2, False)
    cos, sin, (a, b) = jnp.cos(angle), jnp.sin(angle), jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1).astype(x.dtype)


def block(size, attend, ids, positions, x, weights):
    h = normalise(x)
    q, k, v = ((h @ weights[name]).reshape(*x.shape[:2], -1, size.head_dim) for name in "qkv")
    options = {"sinks": weights["sinks"]} if size.sinks else {}
    options |= {"local_window_size": (size.window - 1, 0)} if size.window else {}
    q, k = rotate(q, positions), rotate(k, positions)
    x += attend(q, k, v, ids, **options).reshape(x.shape) @ weights["out"]
    return x + jax.nn.gelu(normalise(x) @ weights["up"]) @ weights["down"]


def unrolled(layer, x, layers):
    for weights in layers:
        x = layer(x, weights)
    return x


def logits_of(size, attend, parameters, tokens, ids, positions=None, stack=unrolled):
    """At each token, the logits of the next."""
    positions = jnp.arange(tokens.shape[1]) if positions is None else positions
    weights = jax.tree.map(lambda x: x.astype(jnp.bfloat16), parameters)
    x = jax.nn.one_hot(tokens, BYTES, dtype=jnp.bfloat16) @ weights["embedding"]
    x = stack(partial(block, size, attend, ids, positions), x, weights["layers"])
    return jnp.dot(normalise(x), weights["head"], preferred_element_type=jnp.float32)


def mean_loss(size, attend, parameters, tokens, ids, stack=unrolled):
    """Nats for each byte that has one before it in its document."""
    logits = logits_of(size, attend, parameters, tokens, ids, stack=stack)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:])
    counts = (ids[:, 1:] == ids[:, :-1]) & (ids[:, 1:] != 0)
    return jnp.where(counts, losses, 0).sum() / jnp.maximum(counts.sum(), 1)


def train(size, attend, tokens, ids, seed=0):
    """The parameters, and each step's loss. `attend` takes query, key, value, ids and options."""
    peak = size.learning_rate
    rate = optax.warmup_cosine_decay_schedule(0, peak, size.steps // 10, size.steps, peak / 10)
    optimiser = optax.chain(
        optax.clip_by_global_norm(1), optax.adamw(rate, b2=0.95, weight_decay=0.1)
    )

    @partial(jax.jit, donate_argnums=(0, 1))
    def step(parameters, state, *batch):
        loss, gradients = jax.value_and_grad(partial(mean_loss, size, attend))(parameters, *batch)
        updates, state = optimiser.update(gradients, state, parameters)
        return optax.apply_updates(parameters, updates), state, loss

    parameters = initialise(size, jax.random.key(seed))
    state, losses = optimiser.init(parameters), []
    order = np.resize(np.random.default_rng(seed).permutation(len(ids)), (size.steps, size.batch))
    for rows in (progress := tqdm(order, unit="step")):
        parameters, state, loss = step(parameters, state, tokens[rows], ids[rows])
        losses.append(loss)
        if len(losses) % 25 == 1:  # Reading a loss waits for the device.
            progress.set_postfix(loss=f"{float(loss):.3f}", refresh=False)
    return parameters, np.array(jax.device_get(losses))


class Model(NamedTuple):
    size: Size
    attend: Callable
    parameters: dict


def main(arguments=None):
    """The trained `Model`, and each step's loss."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, metavar="FOLDER", help="text files, at any depth")
    parser.add_argument("--size", choices=SIZES, default="tiny")
    parser.add_argument("--steps", type=int, help="default: 200 for tiny, 5000 for full")
    parser.add_argument("--sinks", action="store_true", help="learn a sink for each head")
    parser.add_argument("--window", type=int, metavar="TOKENS", help="a sliding window")
    parser.add_argument("--implementation", choices=("te", "xla"), help="default: te on a GPU")
    options = parser.parse_args(arguments)
    size = SIZES[options.size]._replace(sinks=options.sinks, window=options.window)
    if options.steps is not None:
        size = size._replace(steps=options.steps)
    if size.steps < 1 or (size.window is not None and size.window < 1):
        parser.error("--steps and --window must be 1 or more")
    if options.text and not options.text.is_dir():
        parser.error(f"{options.text} is not a folder. Give --text the folder that holds the files")
    tokens, ids = pack(read_documents(options.text), size.length)
    if not len(ids):
        parser.error(f"there is no text in {options.text}. Give --text a folder of text files")

    limit = check_segments(ids)
    print(f"Packed {ids.max():,} documents into {len(ids):,} rows, at most {limit} in one.")
    attend = partial(
        fused_attention,
        is_causal=True,
        max_segments_per_seq=limit,
        implementation=options.implementation,
    )
    try:
        parameters, losses = train(size, attend, tokens, ids)
    except TECompatError as error:
        parser.exit(1, f"{error}\n")
    print(f"The loss went from {losses[0]:.3f} to {losses[-10:].mean():.3f} nats a byte.")
    return Model(size, attend, parameters), losses


if __name__ == "__main__":
    main()
