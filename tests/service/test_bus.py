"""One suite for every bus: in memory, on one Redis, and on a cluster with TLS and an ACL user."""

import threading

import pytest

from oddflow.service.bus import (
    MAX_DEAD_LETTER_BYTES,
    MAX_DEAD_LETTERS,
    WORKER_QUEUES,
    Ack,
    Group,
    Message,
    OverloadError,
    Queue,
    dead_letter,
)
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.bus.redis import RedisBus
from oddflow.settings import SettingsError
from tests.service.processes import wait_until
from tests.service.redis_server import RIGHTS, Certificates, RedisCluster, message, replies

LONG, SHORT = 600, 0.3  # leases that never lapse in a test, and that soon do


@pytest.fixture(scope="module")
def cluster(program, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    tls = Certificates(program("openssl"), folder)
    with RedisCluster(program("redis-server"), folder, user="ids", password="pw", tls=tls) as made:
        yield made


@pytest.fixture(params=["memory", "redis", "cluster"])
def make_bus(request):
    if request.param == "memory":
        return lambda **options: MemoryBus(LONG, **options)
    if request.param == "redis":
        url = request.getfixturevalue("redis_url")
    else:
        nodes = request.getfixturevalue("cluster").nodes
        for node in nodes:
            node.client().flushall()
        url = nodes[0].url
    return lambda **options: RedisBus(url, LONG, **options)


def test_messages_come_once_and_in_order(bus):
    for number in range(3):
        bus.put(Queue.UPLOAD, message(number))
    taken = bus.take([Queue.UPLOAD], 2) + bus.take([Queue.UPLOAD], 2)
    assert [delivery.message for delivery in taken] == [message(0), message(1), message(2)]
    assert {delivery.attempt for delivery in taken} == {1}
    assert bus.take(WORKER_QUEUES) == []


def test_each_queue_has_its_turn(bus):
    for number, queue in enumerate((Queue.FILE, Queue.FILE, Queue.QUICK, Queue.MONITOR)):
        bus.put(queue, message(number))
    assert [delivery.queue for delivery in bus.take(WORKER_QUEUES)] == [Queue.QUICK, Queue.FILE]


def test_a_waiting_consumer_is_woken(bus):
    threading.Timer(0.05, bus.put, [Queue.TAP, message()]).start()
    (delivery,) = bus.take(WORKER_QUEUES, wait=20)
    threading.Timer(0.05, bus.ack, [delivery, b"reply"]).start()
    assert replies(bus, "inbox", wait=20) == [b"reply"]
    assert replies(bus, "inbox", wait=0.0001) == bus.take(WORKER_QUEUES, wait=0.0001) == []


def test_a_message_stays_until_it_is_acked(bus):
    entry = bus.put(Queue.FILE, message())
    (delivery,) = bus.take(WORKER_QUEUES)
    assert bus.holds(Queue.FILE, entry)
    assert bus.depths()[Queue.FILE] == 1
    assert bus.ack(delivery)
    assert not bus.holds(Queue.FILE, entry)
    assert set(bus.depths().values()) == {0}


def test_a_lapsed_message_is_reclaimed_and_acked_once(bus):
    bus.lease = SHORT
    bus.put(Queue.FILE, message())
    (slow,) = bus.take(WORKER_QUEUES)
    second = wait_until(lambda: bus.reclaim(WORKER_QUEUES))
    assert (second.message, second.attempt) == (message(), 2)

    assert bus.ack(second, b"first", (Queue.MONITOR, b"odd"))
    assert not bus.ack(slow, b"late", (Queue.MONITOR, b"odd"))
    assert replies(bus, "inbox") == [b"first"]
    (scored,) = bus.take([Queue.MONITOR], 5)
    assert (scored.message.batch_id, scored.message.body) == ("batch0", b"odd")


def test_a_producer_is_told_of_each_queue_that_its_batch_leaves(bus):
    bus.put(Queue.FILE, message())
    bus.ack(bus.take(WORKER_QUEUES)[0], b"a \nreply", (Queue.MONITOR, b"scored"))
    (scored,) = bus.take([Queue.MONITOR])
    bus.ack(scored)
    assert bus.acks("inbox") == [
        Ack("batch0", Queue.FILE, b"a \nreply", Queue.MONITOR, scored.entry),
        Ack("batch0", Queue.MONITOR, b""),
    ]


def test_renewing_keeps_a_lease_and_releasing_ends_it(bus):
    bus.put(Queue.UPLOAD, message())
    (delivery,) = bus.take(WORKER_QUEUES)
    assert bus.reclaim(WORKER_QUEUES) is None
    bus.release(delivery)
    bus.renew([delivery])
    assert bus.reclaim(WORKER_QUEUES) is None
    bus.release(delivery)
    assert bus.reclaim(WORKER_QUEUES).attempt == 2
    assert bus.reclaim(WORKER_QUEUES) is None


def test_a_full_queue_refuses_and_drops_nothing(make_bus):
    bus = make_bus(max_messages=2)
    for number in range(2):
        bus.put(Queue.FILE, message(number))
    with pytest.raises(OverloadError):
        bus.put(Queue.FILE, message(2))
    for delivery in bus.take(WORKER_QUEUES, 2):
        bus.ack(delivery, forward=(Queue.MONITOR, b"odd"))
    with pytest.raises(OverloadError):  # no monitor reads them
        bus.put(Queue.TAP, message(3))
    bus.put(Queue.UPLOAD, message(4))
    assert bus.depths()[Queue.MONITOR] == 2


def test_the_room_in_bytes_is_exact_and_comes_back(make_bus):
    bus = make_bus(max_bytes=1000)
    bus.put(Queue.TAP, message(0, 400))
    bus.put(Queue.FILE, message(1, 400))
    (first,) = bus.take([Queue.TAP])
    for _ in range(2):  # the second changes no count
        bus.ack(first, b"reply", (Queue.MONITOR, bytes(500)))
    with pytest.raises(OverloadError):
        bus.put(Queue.TAP, message(2, 101))
    bus.put(Queue.TAP, message(2, 100))
    bus.put(Queue.UPLOAD, message(3, 1000))  # requests have their own room
    with pytest.raises(OverloadError):
        bus.put(Queue.UPLOAD, message(4, 1))
    bus.put(Queue.QUICK, message(4, 1000))

    bus.ack(bus.take([Queue.MONITOR])[0])
    with pytest.raises(OverloadError):
        bus.put(Queue.FILE, message(5, 501))
    bus.put(Queue.FILE, message(5, 500))


def test_a_message_with_no_inbox_gets_no_reply(make_bus):
    bus = make_bus()
    bus.put(Queue.TAP, Message("batch", "", b"body"))
    assert bus.ack(bus.take(WORKER_QUEUES)[0], b"reply")
    assert replies(bus, "") == []


def test_a_batch_larger_than_the_room_goes_alone(make_bus):
    bus = make_bus(max_bytes=10)
    bus.put(Queue.TAP, message(0, 1 << 20))
    assert bus.take(WORKER_QUEUES)[0].message == message(0, 1 << 20)


def test_dead_letters_are_bounded_in_bytes(bus):
    for number, size in enumerate([10, MAX_DEAD_LETTER_BYTES - 5, 5]):
        bus.put(Queue.FILE, message(number))
        bus.ack(bus.take(WORKER_QUEUES)[0], forward=(Queue.DEAD_LETTER, bytes(size)))
    assert bus.depths()[Queue.DEAD_LETTER] == 2


def test_only_the_latest_dead_letters_are_kept(bus):
    for number in range(MAX_DEAD_LETTERS + 3):
        bus.put(Queue.FILE, message(number))
        dead_letter(bus, bus.take(WORKER_QUEUES)[0], "it is bad")
    kept = bus.take([Queue.DEAD_LETTER], 100)
    assert (len(kept), kept[0].message.batch_id) == (MAX_DEAD_LETTERS, "batch3")


def test_members_leave_or_lapse(bus):
    bus.announce("a", b"A")
    bus.announce("b", b"B")
    assert sorted(bus.members()) == [b"A", b"B"]
    bus.announce("a", None)
    assert bus.members() == [b"B"]
    bus.lease = SHORT
    bus.announce("c", b"C")
    wait_until(lambda: bus.members() == [b"B"])


def test_groups_are_apart(bus):
    for group in Group:
        bus.announce("a", b"\x00\xff" + group.encode(), group)
    bus.announce("a", None, Group.TAPS)
    assert bus.members(Group.TAPS) == []
    assert bus.members(Group.CONNECTIONS) == [b"\x00\xffconnections"]
    assert bus.members() == [b"\x00\xffworkers"]


def test_settings_are_shared_and_deleted(bus):
    assert bus.setting("x") is None
    bus.set_setting("x", b"1")
    bus.set_setting("empty", b"")
    assert (bus.setting("x"), bus.setting("empty")) == (b"1", b"")
    for _ in range(2):
        bus.set_setting("x", None)
        assert bus.setting("x") is None
    assert [bus.set_default("x", value) for value in (b"1", b"2")] == [b"1", b"1"]


def test_a_secure_cluster_passes_the_check_from_any_node(cluster):
    for node in cluster.nodes:
        bus = RedisBus(node.url)
        bus.check()
        assert bus.addresses() == sorted(("127.0.0.1", each.port) for each in cluster.nodes)


@pytest.mark.parametrize("change", ["-cluster|slots", "-xack"])
def test_a_right_that_a_cluster_lacks_is_named(cluster, change):
    for node in cluster.nodes:
        node.grant(change)
    try:
        with pytest.raises(SettingsError, match="does not give this user enough"):
            RedisBus(cluster.nodes[0].url).check()
    finally:
        for node in cluster.nodes:
            node.grant(*RIGHTS)
