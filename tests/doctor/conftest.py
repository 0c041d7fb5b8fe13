import pytest

from tests.doctor.stand_ins import StandIn
from tests.environment import current


@pytest.fixture
def stand_in(tmp_path):
    return StandIn(tmp_path / "with space", current.release)
