"""Each polyfill's time and scratch memory in both passes, over those of the nearest native call."""

import argparse
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import side_by_side, tables, workloads
from benchmarks.side_by_side import Program
from benchmarks.workloads import LONG, Shape
from harness import checks
from te_compat._src.te import bindings, known_faults

MEDIUM = Shape(batch=8, length=2048, heads=16, kv_heads=4, documents=4)
GPT_OSS = LONG._replace(heads=64, head_size=64)


@dataclass
class Case:
    shape: Shape
    """Of the native call, which is packed and causal."""
    options: dict = field(default_factory=dict)
    operands: dict = field(default_factory=dict)
    head_size: int | None = None
    avoids: object = None
    """Picks the kernel calls that are treated as faulty, which forces the route."""


CASES = {
    "Sinks": Case(GPT_OSS, operands={"sinks": np.zeros(64, "f")}, avoids=attrgetter("has_sinks")),
    "Log-sum-exp": Case(LONG, dict(return_residual=True)),
    "Largest logit": Case(LONG, dict(return_max_logit=True)),
    "Heads of 72, over heads of 80": Case(MEDIUM._replace(head_size=80), head_size=72),
    "Repeated key heads": Case(MEDIUM, avoids=lambda call: call.kv_heads < call.heads),
    "A row for each document, limit 1": Case(
        MEDIUM._replace(documents=1), avoids=attrgetter("packed")
    ),
    "A row for each document, limit 2": Case(
        MEDIUM._replace(documents=2), avoids=attrgetter("packed")
    ),
    "Halved rows": Case(MEDIUM._replace(documents=8), avoids=attrgetter("packed")),
    "A dense mask beside documents": Case(MEDIUM, dict(mask=np.ones((2048, 2048), bool))),
    "float32 ALiBi and its gradient": Case(MEDIUM, operands={"bias": np.zeros((16, 1, 2048), "f")}),
}


def avoiding(affects, attend):
    def forced(*arguments):
        faults = *known_faults.KNOWN_FAULTS, known_faults.KnownFault("", "", affects, "")
        # Plans are cached for each machine, so this one poses as another.
        with (
            mock.patch.object(known_faults, "KNOWN_FAULTS", faults),
            mock.patch.object(bindings, "compute_capability", return_value=91),
        ):
            return attend(*arguments)

    return forced if affects else attend


def programs(name):
    case = CASES[name]
    options = dict(is_causal=True, max_segments_per_seq=case.shape.limit)
    ids = jax.device_put(workloads.pack(case.shape).ids)
    native, d_native = workloads.draw(case.shape)
    shape = case.shape._replace(head_size=case.head_size or case.shape.head_size)
    operands, d_output = workloads.draw(shape)
    operands |= jax.tree.map(jnp.asarray, case.operands)
    attend = avoiding(case.avoids, checks.attention("te", **options, **case.options))
    is_same = case.avoids and not case.operands
    return {
        "native": Program(checks.attention("te", **options), (native, ids, d_native)),
        "polyfill": Program(attend, (operands, ids, d_output), equals="native" if is_same else ""),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11, help="turns for each contender")
    groups = {name: partial(programs, name) for name in CASES}
    rows = (
        (
            *(name, CASES[name].shape, tables.ms(x["native"])),
            tables.time_over(x["polyfill"], x["native"]),
            " / ".join(tables.scratch_mib(x[side]) for side in ("polyfill", "native")),
        )
        for name, x in side_by_side.race(groups, parser.parse_args().rounds)
    )
    tables.show(("Polyfill", "Shape", "Native, ms", "Time over native", "MiB / native"), rows)


if __name__ == "__main__":
    main()
