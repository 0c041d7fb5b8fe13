import pytest

from harness.environment import current
from tests.doctor.stand_ins import StandIn


@pytest.fixture
def stand_in(tmp_path):
    return StandIn(tmp_path / "with space", current.release)
