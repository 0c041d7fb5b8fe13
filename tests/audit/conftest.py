import pytest

from harness.environment import current
from te_compat._src.audit.api import facts

pytest.register_assert_rewrite("tests.audit.helpers")


@pytest.fixture
def release():
    version = current.release.public
    if version not in facts.VERSIONS:
        pytest.skip(
            f"{version} is not in the audit's data: add it to te_compat/_src/testing/releases.py"
        )
    return facts.Release(facts.VERSIONS.index(version))
