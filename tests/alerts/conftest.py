import pytest

from tests.alerts.scenes import Scene


@pytest.fixture
def scene(tmp_path):
    with Scene(tmp_path) as running:
        yield running
