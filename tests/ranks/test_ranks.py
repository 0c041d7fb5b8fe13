"""Sharding and context parallelism with real processes and real collectives.

Each rank gets a GPU of its own if there are enough. If not, they take turns on the first one.
"""

import contextlib
import os
import socket
import subprocess
import sys
import time

import jax
import pytest

from harness import gaps
from matrix import ROOT
from tests.ranks.worker import CASES

pytestmark = [pytest.mark.te, pytest.mark.ranks]

_SECONDS = 400


def variables(rank, count):
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(jax.device_count()))))
    gpus = gpus.split(",")
    own = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "NCCL_SOCKET_IFNAME": "lo"}
    if len(gpus) >= count:
        return own | {"CUDA_VISIBLE_DEVICES": gpus[rank]}
    # NCCL refuses two ranks on one GPU of one host, so each poses as a host, joined by loopback.
    without = dict.fromkeys((f"NCCL_{x}_DISABLE" for x in ("IB", "P2P", "SHM")), "1")
    apart = {"NCCL_HOSTID": f"rank{rank}", "NCCL_NET": "Socket", "NCCL_NVLS_ENABLE": "0"}
    return own | without | apart | {"CUDA_VISIBLE_DEVICES": gpus[0]}


def wait_for_all_or_a_failure(workers):
    deadline = time.monotonic() + _SECONDS
    while time.monotonic() < deadline:
        statuses = [worker.poll() for worker in workers]
        if any(statuses) or None not in statuses:
            return
        time.sleep(0.5)


@pytest.mark.parametrize("count", [2, 4])
def test_every_rank_has_its_share_of_the_right_result(count, tmp_path, record_property):
    if lacking := gaps.gaps_of("te", "backward"):
        pytest.xfail(lacking[0].reason)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    logs = [tmp_path / f"rank{rank}.log" for rank in range(count)]
    with contextlib.ExitStack() as stack:
        workers = []
        for rank, log in enumerate(logs):
            worker = subprocess.Popen(
                [sys.executable, "-m", "tests.ranks.worker", *map(str, (rank, count, port))],
                cwd=ROOT,
                env=os.environ | variables(rank, count),
                stdout=stack.enter_context(log.open("w")),
                stderr=subprocess.STDOUT,
            )
            stack.enter_context(worker)
            stack.callback(worker.kill)
            workers.append(worker)
        wait_for_all_or_a_failure(workers)
    said = [log.read_text() for log in logs]
    for name in CASES:
        assert all(f"right: {name}\n" in text for text in said), "\n".join(x[-3000:] for x in said)
    record_property("ranks", {"count": count, "gpus": count if jax.device_count() >= count else 1})
