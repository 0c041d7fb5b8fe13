"""Waits for the programs that JAX is running in the background on the CPU."""

import contextlib
import functools
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

# JAX 0.5 and 0.6 have the second name, and 0.4 has no such mesh.
_set_mesh = getattr(jax, "set_mesh", None) or getattr(
    jax.sharding, "use_mesh", contextlib.nullcontext
)


def wait_for_programs() -> None:
    """Wait even for programs whose results the caller has dropped.

    XLA runs a device's own programs in order, and likewise all programs that span devices. So a
    program has finished when a later, trivial one of its kind has. JAX 0.4 does not order the
    programs that span devices, so there only those whose results are alive are waited for.
    """
    for program in _trivial_programs(tuple(jax.local_devices(backend="cpu"))):
        program().block_until_ready()
    for array in jax.live_arrays("cpu"):  # Other threads may have queues of their own.
        with contextlib.suppress(RuntimeError):  # The array's owner gets this error, not we.
            array.block_until_ready()


@functools.cache
def _trivial_programs(devices: tuple[jax.Device, ...]) -> list[Callable[[], jax.Array]]:
    programs: list[Callable[[], jax.Array]] = []
    for group in *([device] for device in devices), devices:
        mesh = Mesh(np.array(group), "devices")
        program = jax.jit(lambda: 0, out_shardings=NamedSharding(mesh, PartitionSpec()))
        with contextlib.ExitStack() as stack:
            # Hide any mesh of the caller's. JAX refuses that inside `jit`.
            with contextlib.suppress(ValueError):
                stack.enter_context(_set_mesh(mesh))
            programs.append(program.lower().compile())
    return programs
