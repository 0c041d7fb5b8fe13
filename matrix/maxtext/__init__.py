"""Checks of a MaxText checkout, unchanged and ported. `nox -s maxtext -- PATH` runs them.

Each module is a program for `te-compat run`, with MaxText's src/ folder on PYTHONPATH.
"""

import os
from importlib import resources

from te_compat import detect
from te_compat._src.testing.releases import Stack

STACK = Stack(
    "maxtext",
    (
        *("jax==0.10.2", "flax==0.12.7", "optax", "orbax-checkpoint", "omegaconf", "aqtp", "qwix"),
        *("tokamax", "grain", "ml-collections", "pathwaysutils", "tensorboardx", "jaxtyping"),
        *("einops", "transformers", "drjax", "chex", "jinja2", "datasets", "sentencepiece"),
        *("tiktoken", "pillow", "sympy"),
    ),
)
"""What MaxText e591f30cb imports in order to train."""
_OLDER_STACK = Stack(
    "maxtext-older", (*STACK.requirements, "tensorflow-cpu", "tensorflow-datasets", "numpy<2.5")
)
"""The same for the parent of eb52c0ba4."""

QUICK_COMPILING = {
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    "XLA_FLAGS": "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1",
}
"""Most of a run is compiling. A JAX that lacked one of these flags would abort."""

_SMALL_MODEL = dict(
    run_name="check",
    hardware="gpu",
    skip_jax_distributed_system=True,
    override_model_config=True,
    enable_tensorboard=False,
    base_num_decoder_layers=1,
    base_emb_dim=64,
    base_mlp_dim=64,
    base_num_query_heads=4,
    base_num_kv_heads=2,
    head_dim=64,
    vocab_size=64,
    max_target_length=128,
    max_segments_per_seq=16,
    per_device_batch_size=2,
    ici_fsdp_parallelism=-1,
)


def has_packed_ring(source):
    """It came with eb52c0ba4, as did the positions that the port needs."""
    return b"segment_positions" in (source / "maxtext/layers/attention_op.py").read_bytes()


def stack_for(source):
    return STACK if has_packed_ring(source) else _OLDER_STACK


def stay_offline():
    """Keep MaxText away from Google Cloud and Hugging Face. Call it before importing MaxText."""
    os.environ.update(DECOUPLE_GCLOUD="TRUE", HF_HUB_OFFLINE="1")


def command_line(**options):
    """MaxText's arguments for a small model with these options."""
    config = resources.files("maxtext") / "configs" / "decoupled_base_test.yml"
    return ["train", str(config), *(f"{k}={v}" for k, v in (_SMALL_MODEL | options).items())]


def report(check, cases):
    """Print what `check` finds for each case, and return the program's exit status."""
    status = 0
    for case in cases:
        is_right, seen = check(case)
        print(f"{detect().version} {case}: {'right' if is_right else 'WRONG'}, {seen}", flush=True)
        status |= not is_right
    return status
