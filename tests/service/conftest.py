from contextlib import ExitStack

import pytest

from oddflow.service.bus.memory import MemoryBus
from oddflow.service.bus.redis import RedisBus
from tests.service.doubles import PortModel, gateway_on, worker_on
from tests.service.redis_server import RedisServer

LEASE = 0.6


@pytest.fixture(autouse=True)
def quick_acks(monkeypatch):
    """The monitor acks a batch once the flow log has it."""
    monkeypatch.setattr("oddflow.service.monitor.flow_log.log.FLUSH_SECONDS", 0.1)


@pytest.fixture(scope="session")
def shared_redis(program, tmp_path_factory):
    with RedisServer(program("redis-server"), tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def own_redis(program, tmp_path):
    """For tests that stop or reconfigure it."""
    with RedisServer(program("redis-server"), tmp_path) as server:
        yield server


@pytest.fixture
def redis_url(shared_redis):
    shared_redis.client().flushall()
    return shared_redis.url


@pytest.fixture(params=["memory", "redis"])
def make_bus(request):
    if request.param == "memory":
        return lambda **options: MemoryBus(**{"lease": LEASE, **options})
    url = request.getfixturevalue("redis_url")
    return lambda **options: RedisBus(url, **{"lease": LEASE, **options})


@pytest.fixture
def bus(make_bus):
    return make_bus()


@pytest.fixture
def model():
    return PortModel()


@pytest.fixture
def service(model, tmp_path):
    """Starts a worker and a gateway in this process. The state folder is `tmp_path`."""
    with ExitStack() as stack:

        def start(**options):
            bus = MemoryBus()
            stack.enter_context(worker_on(bus, model))
            front = stack.enter_context(gateway_on(bus, tmp_path, **options))
            stack.callback(model.gate.set)
            return front

        yield start
