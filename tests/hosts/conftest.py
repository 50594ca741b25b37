import numpy as np
import pytest

from tests.hosts.office import learn, office

DESKTOPS = 12


@pytest.fixture
def rng():
    return np.random.default_rng(5)


@pytest.fixture(scope="session")
def yesterday():
    return office(3, 0, DESKTOPS)


@pytest.fixture(scope="session")
def today():
    return office(3, 1, DESKTOPS)


@pytest.fixture(scope="session")
def habits(yesterday):
    return learn(yesterday)
