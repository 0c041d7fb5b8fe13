"""How much of the suite each release runs, and on which JAX."""

from te_compat._src.testing.releases import BY_VERSION, NEWEST, RELEASES

LAST = RELEASES[-1].version
TOOLS = "tests/audit", "tests/cli", "tests/doctor", "tests/matrix", "tests/testing"
"""The folders whose tests do not depend on the version of JAX, unless they are marked `te`."""

# The release on the left runs the whole suite. Those on its right have the same features, refusals
# and known faults, so they run only the smoke tests. A release that is not listed runs everything.
_ALIKE = {
    "2.2.0": "2.3.0 2.4.0",
    "2.5.0": "2.6.0.post1 2.7.0 2.8.0",
    "2.10.0": "2.11.0",
    "2.13.0": "2.12.0",
    "2.17.1": "2.14.0 2.14.1 2.15.0 2.16.0 2.16.1 2.17.0 2.18.0 2.19.0",
    "2.21.0": "2.20.2",
}
REPRESENTED_BY = {other: whole for whole, others in _ALIKE.items() for other in others.split()}
"""For each release that runs only the smoke tests, the one that runs the whole suite for it."""


def selection(version):
    """The argument of pytest's -m. The tests marked thorough are about te_compat's own logic."""
    if version in REPRESENTED_BY:
        return "te and smoke"
    return "te" if version == LAST else "te and not thorough"


def stack(version):
    """The last release and the smoke tests take the newest JAX, so that each JAX is exercised."""
    release = BY_VERSION[version]
    takes_newest = version == LAST or version in REPRESENTED_BY
    return NEWEST if takes_newest and release.has_shardy else release.stack
