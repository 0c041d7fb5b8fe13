"""Compares the modelled gate with each release's own, compiled from a clone of TransformerEngine.

    python -m matrix.gate PATH_TO_CLONE

Up to 2.19, ``nvte_get_fused_attn_backend`` is plain C++ over its arguments, the GPU's number and
cuDNN's version. So it compiles without CUDA, and both gates can be asked about the same calls.
"""

import argparse
import ctypes
import os
import random
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

from packaging.version import Version

from te_compat._src.testing import gate
from te_compat._src.testing.config import KernelConfig, ModelledMachine, is_deterministic
from te_compat._src.testing.releases import BY_VERSION

_COMMON = "transformer_engine/common"
_STAND_INS = """
#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <ostream>
#define NVTE_CHECK(...)
#define NVTE_ERROR(...) throw 0
#define cout ostream(nullptr)
enum NVTEDType { kNVTEFloat16, kNVTEBFloat16, kNVTEFloat8E4M3, kNVTEFloat8E5M2, kNVTEFloat32 };
enum class DType { kInt32, kInt64 };
int gpu_number, cudnn_number;
size_t cudnnGetVersion() { return cudnn_number; }
namespace transformer_engine {
template <typename T> T getenv(const char *, T fallback) { return fallback; }
}
namespace transformer_engine::cuda {
int current_device() { return 0; }
int sm_arch(int) { return gpu_number; }
}
"""
_DTYPES = {"float16": 0, "bfloat16": 1, "float32": 4}
_CUDNNS = (
    "9.0 9.1 9.2 9.3 9.5 9.6 9.7 9.7.1 9.8 9.9 9.10 9.10.1 9.10.2 9.11 9.11.1 9.12 9.13 9.13.1 "
    "9.14 9.15 9.17 9.18 9.18.1 9.19 9.21 9.23 9.25 9.26"
)
_MASKS = "NO", "CAUSAL", "CAUSAL_BOTTOM_RIGHT"
_PADDING_MASKS = "PADDING", "PADDING_CAUSAL", "PADDING_CAUSAL_BOTTOM_RIGHT"

Gate = Callable[[KernelConfig, ModelledMachine], str]


def find_ref(clone: Path, release: Version) -> str | None:
    """The release's tag or, where the clone lacks that, its branch."""
    name = "v" + release.base_version.removesuffix(".0")
    for ref in name, f"release_{name}", f"origin/release_{name}":
        command = "git", "-C", clone, "rev-parse", "--quiet", "--verify", ref
        if subprocess.run(command, stdout=subprocess.DEVNULL).returncode == 0:
            return ref
    return None


def compile_gate(clone: Path, ref: str, folder: Path) -> Gate:
    def definitions(path: str, start: str) -> str:
        command = "git", "-C", clone, "show", f"{ref}:{_COMMON}/{path}"
        text = subprocess.check_output(command, text=True)
        return "\n".join(re.findall(rf"(?ms)^(?:{start}).*?^}};?$", text))

    enums = definitions("include/transformer_engine/fused_attn.h", "enum NVTE_")
    offsets = definitions("fused_attn/utils.cu", "DType get_ragged_offset_dtype")
    functions = definitions("fused_attn/fused_attn.cpp", r"NVTE_\w+ nvte_get_")
    signature = re.findall(r"nvte_get_fused_attn_backend\((.*?)\) {", functions, re.DOTALL)[0]
    parameters = [parameter.split() for parameter in signature.split(",")]
    casts = ", ".join(f"({kind})(int64_t)x[{at}]" for at, (kind, _) in enumerate(parameters))
    source = f"""{_STAND_INS}{enums}
        namespace fused_attn {{ {offsets} }}
        {functions}
        extern "C" int ask(int gpu, int cudnn, int64_t *x) {{
            gpu_number = gpu, cudnn_number = cudnn;
            return nvte_get_fused_attn_backend({casts});
        }}"""
    output = folder / f"{ref.replace('/', '-')}.so"
    command = "c++", "-std=c++17", "-shared", "-fPIC", "-w", "-o", output, "-xc++", "-"
    subprocess.run(command, input=source, text=True, check=True)
    library = ctypes.CDLL(str(output))
    members = {name: int(value) for name, value in re.findall(r"NVTE_(\w+) = (-?\d+)", enums)}
    backends = {members[x]: x for x in (gate.GENERAL, gate.SHORT, gate.NONE) if x in members}

    def ask(config: KernelConfig, machine: ModelledMachine) -> str:
        values = _arguments(config, members)
        packed = (ctypes.c_int64 * len(parameters))(*(values[name] for _, name in parameters))
        major, minor, patch = machine.cudnn
        cudnn = major * 10000 + minor * 100 + patch
        return backends[library.ask(machine.compute_capability, cudnn, packed)]

    return ask


def _arguments(config: KernelConfig, members: dict[str, int]) -> dict[str, int]:
    """By the names of the C++ parameters. The gate asks only whether there is any dropout."""
    return dict(
        is_training=config.training,
        q_dtype=_DTYPES[config.dtype],
        kv_dtype=_DTYPES[config.dtype],
        qkv_layout=members[config.layout],
        bias_type=members[config.bias],
        attn_mask_type=members[config.mask],
        softmax_type=members.get(config.softmax, 0),
        dropout=config.dropout > 0,
        num_attn_heads=config.heads,
        num_gqa_groups=config.kv_heads,
        max_seqlen_q=config.q_length,
        max_seqlen_kv=config.kv_length,
        head_dim_qk=config.qk_dim,
        head_dim_v=config.v_dim,
        window_size_left=config.left,
        window_size_right=config.right,
        return_max_logit=config.return_max_logit,
        cuda_graph=False,
        deterministic=is_deterministic(),
    )


def draw_calls(release: Version, count: int) -> Iterator[tuple[KernelConfig, ModelledMachine]]:
    """Calls that this release's JAX side can ask about. Plain choices are the likeliest."""
    generator = random.Random(0)

    def mostly(usual, *others):
        return usual if generator.random() < 0.7 else generator.choice(others)

    cudnns = [(*Version(text).release, 0)[:3] for text in _CUDNNS.split()]
    lengths = 1, 100, 128, 512, 1024, 2048
    for _ in range(count):
        gpu = generator.choice([90, 90, 90, 80, 80, 75, 86, 89, 100, 103, 120, 121])
        machine = ModelledMachine(release, generator.choice(cudnns), gpu)
        is_packed, q_length = generator.random() < 0.4, generator.choice(lengths)
        layouts = ("THD_THD_THD", "THD_T2HD", "T3HD"), ("BSHD_BSHD_BSHD", "BSHD_BS2HD", "BS3HD")
        qk_dim = mostly(64, 12, 72, 128, 192, 256, 512)
        window = mostly((-1, -1), (7, 0), (7, 0), (-1, 0), (7, 7), (7, -1), (-1, 7))
        config = KernelConfig(
            dtype=mostly("bfloat16", "float16", "float16", "float32"),
            layout=mostly(*layouts[not is_packed]),
            mask=generator.choice(_PADDING_MASKS + _MASKS * (not is_packed)) + "_MASK",
            bias=mostly("NO_BIAS", *["POST_SCALE_BIAS"] * 4, "PRE_SCALE_BIAS"),
            heads=4,
            kv_heads=mostly(4, 2),
            q_length=q_length,
            kv_length=mostly(q_length, *lengths),
            qk_dim=qk_dim,
            v_dim=mostly(qk_dim, 64, 128, 256) if machine.since("2.5") else qk_dim,
            dropout=mostly(0, 0.1),
            softmax=mostly("VANILLA", "LEARNABLE" if machine.since("2.10") else "VANILLA")
            + "_SOFTMAX",
            left=window[0] if machine.since("1.12") else -1,
            right=window[1] if machine.since("1.12") else -1,
            training=mostly(True, not machine.since("2.5")),
            return_max_logit=mostly(False, machine.since("2.19")),
        )
        os.environ["NVTE_ALLOW_NONDETERMINISTIC_ALGO"] = mostly("1", "0")
        yield config, machine


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("clone", type=Path, help="a git clone of TransformerEngine, with its tags")
    parser.add_argument("--calls", type=int, default=50_000, help="for each release")
    arguments = parser.parse_args()
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        for release in (x for x in map(Version, BY_VERSION) if x < Version("2.20")):
            if not (ref := find_ref(arguments.clone, release)):
                parser.error(f"{arguments.clone} has no tag or branch for {release}: fetch them")
            real_gate = compile_gate(arguments.clone, ref, Path(folder))
            accepted, differences = 0, []
            for config, machine in draw_calls(release, arguments.calls):
                real, modelled = real_gate(config, machine), gate.choose(config, machine)
                accepted += real != gate.NONE
                if real != modelled.backend:
                    call = " ".join(map(str, list(asdict(config).values())[:16]))
                    differences.append(f"  {machine}: {call}: {real}, but modelled {modelled}")
            print(f"{ref}: {accepted} of {arguments.calls} accepted, {len(differences)} differ")
            print(*differences[:3], sep="\n", end="\n" * bool(differences))
            failures += len(differences)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
