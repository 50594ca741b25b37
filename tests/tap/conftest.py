import pytest

from tests.service.conftest import own_redis  # noqa: F401
from tests.tap.wire import Wire


@pytest.fixture
def wire():
    with Wire() as made:
        yield made
