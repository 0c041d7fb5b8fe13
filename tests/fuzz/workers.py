"""Running draws in another process."""

import multiprocessing
import os
import sys

_DRAWS_IN_A_PROCESS = 40
"""Compiled programs pile up."""
_SECONDS_FOR_A_DRAW = 300


def _serve(connection, release, source):
    if source:
        sys.path.insert(0, source)
    os.environ["XLA_FLAGS"] = (
        os.getenv("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=8"
    )
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if release:
        from te_compat import testing

        testing.install(release)
    import jax

    from tests.fuzz.verdicts import verdict

    jax.config.update("jax_default_matmul_precision", "highest")
    for chosen in iter(connection.recv, None):
        connection.send(verdict(chosen))


class Worker:
    """Gives verdicts from a process of its own, so that a crash or a hang is a verdict too."""

    def __init__(self, release, source):
        self.arguments, self.process, self.draws = (release, source), None, 0

    def verdict(self, chosen):
        if self.process is None:
            context = multiprocessing.get_context("spawn")
            self.connection, theirs = context.Pipe()
            self.process = context.Process(target=_serve, args=(theirs, *self.arguments))
            self.process.start()
            theirs.close()
        self.connection.send(chosen)
        self.draws += 1
        try:
            is_done = self.connection.poll(_SECONDS_FOR_A_DRAW)
            found = self.connection.recv() if is_done else ("the process hung", "")
        except (EOFError, ConnectionError):
            is_done, found = False, ("the process died", "")
        if not is_done or self.draws % _DRAWS_IN_A_PROCESS == 0:
            self.stop()
        return found

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.join()
        self.process = None
