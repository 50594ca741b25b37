"""What only a Redis, or a cluster of them, can do to the bus."""

import threading
import time
from contextlib import contextmanager
from itertools import count
from random import Random

import pytest

from oddflow.service.bus import WORKER_QUEUES, OverloadError, Queue, UnavailableError
from oddflow.service.bus.messages import HeadBatch, ScoredBatch, decode
from oddflow.service.bus.redis import MONITORED_SHARE, PREFIX, RedisBus
from oddflow.service.runtime import retry
from tests.conftest import ROOT
from tests.service.processes import wait_until
from tests.service.redis_server import (
    RedisCluster,
    RedisServer,
    message,
    relay,
    replies,
    round_trip,
)

MEBIBYTE = 1 << 20
LEASE = 600  # never lapses in a test


def fill(bus, queue, size, numbers):
    """How many batches fit before one is refused. None if none is."""
    for fitted, number in enumerate(numbers):
        try:
            bus.put(queue, message(number, size))
        except OverloadError:
            return fitted
    return None


def test_the_bus_comes_back_after_redis_restarts_empty(own_redis):
    bus = RedisBus(own_redis.url, LEASE, max_bytes=20)
    entry = bus.put(Queue.FILE, message())
    (before,) = bus.take(WORKER_QUEUES)
    own_redis.stop()
    with pytest.raises(UnavailableError):
        bus.take(WORKER_QUEUES)
    own_redis.start()
    assert not bus.holds(Queue.FILE, entry)
    assert not bus.ack(before, b"stale")
    round_trip(bus)
    own_redis.run("SCRIPT FLUSH")
    round_trip(bus)
    assert fill(bus, Queue.FILE, 5, count()) == 4


def test_batches_leases_and_their_bytes_outlast_a_restart(program, tmp_path):
    with RedisServer(program("redis-server"), tmp_path, "--appendonly", "yes") as server:
        bus = RedisBus(server.url, LEASE, max_bytes=1000)
        assert fill(bus, Queue.TAP, 100, count()) == 10
        done, held = bus.take(WORKER_QUEUES, 2)
        bus.ack(done, b"reply", (Queue.MONITOR, bytes(40)))
        server.stop()
        server.start()
        assert fill(bus, Queue.TAP, 20, count(10)) == 3
        assert replies(bus, "inbox") == [b"reply"]
        assert (bus.ack(done), bus.ack(held)) == (False, True)
        assert bus.take(WORKER_QUEUES)[0].message == message(2, 100)


def test_a_queue_that_was_deleted_by_hand_gives_its_room_back(redis_url, shared_redis):
    bus = RedisBus(redis_url, max_bytes=1000)
    assert fill(bus, Queue.MONITOR, 100, count()) == 10
    shared_redis.run("DEL", f"{PREFIX}queue:findings")
    assert fill(bus, Queue.TAP, 100, range(5)) is None
    assert fill(bus, Queue.MONITOR, 100, count()) == 5


@pytest.mark.parametrize(
    ("most", "policy", "warned"),
    [
        ("1gb", "allkeys-lru", 1),
        ("1gb", "volatile-ttl", 1),
        ("1gb", "noeviction", 0),
        (0, "allkeys-lru", 0),
    ],
)
def test_a_redis_that_evicts_is_warned_of(own_redis, caplog, most, policy, warned):
    own_redis.run("CONFIG SET", "maxmemory", most, "maxmemory-policy", policy)
    RedisBus(own_redis.url).check()
    assert caplog.text.count("maxmemory-policy") == warned


def test_a_redis_that_is_loading_is_waited_for(own_redis):
    bus = RedisBus(own_redis.url)
    for number in range(300):
        bus.set_setting(str(number), Random(number).randbytes(2048))
    own_redis.run("SAVE")
    own_redis.stop()
    slowly = ["--key-load-delay", "100000", "--loading-process-events-interval-bytes", "1024"]
    own_redis.start(*slowly, wait=False)

    def loading():
        with pytest.raises(UnavailableError) as away:
            bus.put(Queue.TAP, message())
        return "loading" in str(away.value)

    wait_until(loading)
    bus.check()
    own_redis.run("CONFIG SET", "key-load-delay", 0)
    assert retry(lambda: bus.setting("299"), 60)
    round_trip(bus)


def test_batches_are_refused_before_redis_would_evict(own_redis):
    most = 16 * MEBIBYTE
    own_redis.run("CONFIG SET", "maxmemory", most, "maxmemory-policy", "allkeys-lru")
    bus, numbers = RedisBus(own_redis.url), count()
    taps = fill(bus, Queue.TAP, 100_000, numbers)
    assert 0.5 * most < taps * 100_000 < MONITORED_SHARE * most
    uploads = fill(bus, Queue.UPLOAD, 100_000, numbers)
    assert uploads > 5
    with pytest.raises(OverloadError, match="maxmemory"):
        bus.put(Queue.UPLOAD, message(0, 100_000))
    assert sum(bus.depths().values()) == taps + uploads
    assert own_redis.client().info("stats")["evicted_keys"] == 0


def test_a_redis_out_of_memory_is_drained(own_redis):
    bus = RedisBus(own_redis.url, LEASE)
    bus.put(Queue.TAP, message())
    own_redis.run("CONFIG SET", "maxmemory", 1)
    bus.check()
    with pytest.raises(OverloadError):
        bus.put(Queue.TAP, message(1))
    bus.announce("a", b"A")
    assert bus.members() == [b"A"]
    bus.release(bus.take(WORKER_QUEUES)[0])
    assert bus.ack(bus.reclaim(WORKER_QUEUES), b"reply", (Queue.MONITOR, b"odd"))
    assert replies(bus, "inbox") == [b"reply"]
    assert bus.ack(bus.take([Queue.MONITOR])[0])
    assert set(bus.depths().values()) == {0}
    bus.put(Queue.TAP, message(1))  # or, with nothing left to drain, it would wait for ever


def test_a_frozen_redis_times_out_and_no_reply_goes_astray(own_redis):
    bus = RedisBus(f"{own_redis.url}?socket_timeout=1", LEASE)
    for name in "ab":
        retry(lambda name=name: bus.set_setting(name, name.encode()), 60)
    with own_redis.frozen(), pytest.raises(UnavailableError, match="Timeout"):
        bus.setting("a")
    assert retry(lambda: bus.setting("b"), 60) == b"b"


def test_a_model_may_take_longer_to_send_than_the_timeout(own_redis):
    model = bytes(range(256)) * (100 * MEBIBYTE // 256)
    with relay([own_redis.port], pause=0.0015) as port:
        started = time.monotonic()
        RedisBus(f"redis://127.0.0.1:{port}?socket_timeout=2").set_setting("model", model)
        assert time.monotonic() - started > 2
    assert RedisBus(own_redis.url).setting("model") == model


def test_a_name_that_moves_to_a_new_master_is_followed(own_redis, redis_url, shared_redis):
    ports = [own_redis.port]
    with relay(ports) as port:
        bus = RedisBus(f"redis://127.0.0.1:{port}", LEASE)
        round_trip(bus)
        own_redis.run("REPLICAOF", "127.0.0.1", shared_redis.port)
        ports[0] = shared_redis.port
        with pytest.raises(UnavailableError, match=r"(?i)read.?only"):
            bus.members()
        round_trip(bus)


@pytest.fixture(scope="module")
def cluster_and_early_bus(program, tmp_path_factory):
    cluster = RedisCluster(program("redis-server"), tmp_path_factory.mktemp("cluster"), True)
    bus = RedisBus(cluster.masters[0].url, LEASE)
    bus.check()
    with pytest.raises(UnavailableError):
        bus.members()
    with cluster:
        yield cluster, bus


@pytest.fixture
def cluster(cluster_and_early_bus):
    for master in cluster_and_early_bus[0].masters:
        master.client().flushall()
    return cluster_and_early_bus[0]


@pytest.fixture
def early_bus(cluster_and_early_bus):
    """It was made before the cluster was, and was told of one node."""
    return cluster_and_early_bus[1]


@pytest.mark.parametrize("clustered", [False, True])
def test_batches_that_version_1_queued_are_taken(request, clustered):
    """On a cluster, it kept each body in a key of its own."""
    cluster = request.getfixturevalue("cluster") if clustered else None
    server = cluster.owner(PREFIX) if clustered else request.getfixturevalue("own_redis")
    bus = RedisBus(server.url, LEASE)
    for queue, name, kind in (("tap", "batch", HeadBatch), ("findings", "findings", ScoredBatch)):
        body = (ROOT / "tests" / "formats" / "1" / name).read_bytes()
        blob = f"{{oddflow-0badcafe}}:{queue}:t-1" if clustered else ""
        if blob:
            cluster.owner(blob).run("SET", blob, body)
        fields = {"ticket": "t-1", "inbox": "", "body": b"" if blob else body, "blob": blob}
        server.client().xadd(f"{{oddflow}}:queue:{queue}", fields | {"size": len(body)})
        (delivery,) = bus.take([*WORKER_QUEUES, Queue.MONITOR])
        assert len(decode(delivery.message.body, kind).heads) > 0
        assert bus.ack(delivery)
        assert not blob or not cluster.owner(blob).run("EXISTS", blob)


@contextmanager
def moving(cluster, key):
    """While the block runs, the key's slot is between two masters, and its keys have moved."""
    source = cluster.owner(key)
    target = next(node for node in cluster.masters if node is not source)
    slot = source.run("CLUSTER KEYSLOT", key)
    target.run("CLUSTER SETSLOT", slot, "IMPORTING", source.run("CLUSTER MYID"))
    source.run("CLUSTER SETSLOT", slot, "MIGRATING", target.run("CLUSTER MYID"))
    keys = source.run("CLUSTER GETKEYSINSLOT", slot, 100)
    source.client().migrate("127.0.0.1", target.port, keys, 0, 20_000)

    def end():
        for node in (target, *cluster.masters):
            node.run("CLUSTER SETSLOT", slot, "NODE", target.run("CLUSTER MYID"))

    ending = threading.Timer(0.2, end)
    yield ending.start
    ending.join()


def test_slots_move_under_a_batch(cluster, early_bus):
    bus = early_bus
    bus.set_setting("x", b"1")
    bus.put(Queue.TAP, message())
    (delivery,) = bus.take(WORKER_QUEUES)
    with moving(cluster, PREFIX) as end:
        assert bus.setting("x") == b"1"
        end()
        assert retry(lambda: bus.ack(delivery, b"reply"), 60)
    assert replies(bus, "inbox") == [b"reply"]
    round_trip(bus)


def test_masters_are_killed_and_their_replicas_promoted(cluster, early_bus):
    bus, sent = early_bus, [message(number) for number in range(30)]
    for each in sent:
        bus.put(Queue.TAP, each)
    home = cluster.owner(PREFIX)

    # One of the two is the only node that the bus was told of.
    cluster.fail_over(next(node for node in cluster.masters if node is not home))()
    taken = retry(lambda: bus.take(WORKER_QUEUES, 30), 60)
    assert [each.message for each in taken] == sent

    assert bus.ack(taken[0], b"0")
    promote = cluster.fail_over(home)
    with pytest.raises(UnavailableError):
        bus.ack(taken[1], b"1")
    promote()
    finished = [retry(lambda each=each: bus.ack(each, b"1"), 60) for each in taken]
    assert finished == [False] + [True] * 29
    assert replies(bus, "inbox") == [b"0"] + [b"1"] * 29
    round_trip(bus)
