"""One suite for every bus: in memory, on one Redis, and on a cluster with TLS and an ACL user."""

import threading

import pytest

from oddflow.service.bus import (
    LANES,
    SET_ASIDE_BYTES,
    SET_ASIDE_LIMIT,
    Group,
    Message,
    OverloadError,
    Queue,
)
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.bus.redis import RedisBus
from oddflow.settings import SettingsError
from tests.service.processes import wait_until
from tests.service.redis_server import RIGHTS, Certificates, RedisCluster, message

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
    assert bus.take(LANES) == []


def test_each_queue_has_its_turn(bus):
    for number, queue in enumerate((Queue.FILE, Queue.FILE, Queue.QUICK, Queue.FINDINGS)):
        bus.put(queue, message(number))
    assert [delivery.queue for delivery in bus.take(LANES)] == [Queue.QUICK, Queue.FILE]


def test_a_waiting_consumer_is_woken(bus):
    threading.Timer(0.05, bus.put, [Queue.TAP, message()]).start()
    (delivery,) = bus.take(LANES, wait=20)
    threading.Timer(0.05, bus.finish, [delivery, b"reply"]).start()
    assert bus.replies("inbox", wait=20) == [b"reply"]
    assert bus.replies("inbox", wait=0.0001) == bus.take(LANES, wait=0.0001) == []


def test_a_message_stays_until_it_is_finished(bus):
    entry = bus.put(Queue.FILE, message())
    (delivery,) = bus.take(LANES)
    assert bus.holds(Queue.FILE, entry)
    assert bus.depths()[Queue.FILE] == 1
    assert bus.finish(delivery)
    assert not bus.holds(Queue.FILE, entry)
    assert set(bus.depths().values()) == {0}


def test_a_lapsed_message_is_reclaimed_and_finished_once(bus):
    bus.lease = SHORT
    bus.put(Queue.FILE, message())
    (slow,) = bus.take(LANES)
    second = wait_until(lambda: bus.reclaim(LANES))
    assert (second.message, second.attempt) == (message(), 2)

    assert bus.finish(second, b"first", (Queue.FINDINGS, b"odd"))
    assert not bus.finish(slow, b"late", (Queue.FINDINGS, b"odd"))
    assert bus.replies("inbox") == [b"first"]
    (finding,) = bus.take([Queue.FINDINGS], 5)
    assert (finding.message.ticket, finding.message.body) == ("ticket0", b"odd")


def test_renewing_keeps_a_lease_and_releasing_ends_it(bus):
    bus.put(Queue.UPLOAD, message())
    (delivery,) = bus.take(LANES)
    assert bus.reclaim(LANES) is None
    bus.release(delivery)
    bus.renew([delivery])
    assert bus.reclaim(LANES) is None
    bus.release(delivery)
    assert bus.reclaim(LANES).attempt == 2
    assert bus.reclaim(LANES) is None


def test_a_full_queue_refuses_and_drops_nothing(make_bus):
    bus = make_bus(limit=2)
    for number in range(2):
        bus.put(Queue.FILE, message(number))
    with pytest.raises(OverloadError):
        bus.put(Queue.FILE, message(2))
    for delivery in bus.take(LANES, 2):
        bus.finish(delivery, forward=(Queue.FINDINGS, b"odd"))
    with pytest.raises(OverloadError):  # nobody is writing the findings
        bus.put(Queue.TAP, message(3))
    bus.put(Queue.UPLOAD, message(4))
    assert bus.depths()[Queue.FINDINGS] == 2


def test_the_room_in_bytes_is_exact_and_comes_back(make_bus):
    bus = make_bus(room=1000)
    bus.put(Queue.TAP, message(0, 400))
    bus.put(Queue.FILE, message(1, 400))
    (first,) = bus.take([Queue.TAP])
    for _ in range(2):  # the second changes no count
        bus.finish(first, b"reply", (Queue.FINDINGS, bytes(500)))
    with pytest.raises(OverloadError):
        bus.put(Queue.TAP, message(2, 101))
    bus.put(Queue.TAP, message(2, 100))
    bus.put(Queue.UPLOAD, message(3, 1000))  # requests have their own room
    with pytest.raises(OverloadError):
        bus.put(Queue.UPLOAD, message(4, 1))
    bus.put(Queue.QUICK, message(4, 1000))

    bus.finish(bus.take([Queue.FINDINGS])[0])
    with pytest.raises(OverloadError):
        bus.put(Queue.FILE, message(5, 501))
    bus.put(Queue.FILE, message(5, 500))


def test_a_message_with_no_inbox_gets_no_reply(make_bus):
    bus = make_bus()
    bus.put(Queue.TAP, Message("ticket", "", b"body"))
    assert bus.finish(bus.take(LANES)[0], b"reply")
    assert bus.replies("") == []


def test_a_batch_larger_than_the_room_goes_alone(make_bus):
    bus = make_bus(room=10)
    bus.put(Queue.TAP, message(0, 1 << 20))
    assert bus.take(LANES)[0].message == message(0, 1 << 20)


def test_set_aside_batches_are_bounded_in_bytes(bus):
    for number, size in enumerate([10, SET_ASIDE_BYTES - 5, 5]):
        bus.put(Queue.FILE, message(number))
        bus.finish(bus.take(LANES)[0], forward=(Queue.SET_ASIDE, bytes(size)))
    assert bus.depths()[Queue.SET_ASIDE] == 2


def test_only_the_latest_set_aside_batches_are_kept(bus):
    for number in range(SET_ASIDE_LIMIT + 3):
        bus.put(Queue.FILE, message(number))
        bus.finish(bus.take(LANES)[0], forward=(Queue.SET_ASIDE, b"bad"))
    kept = bus.take([Queue.SET_ASIDE], 100)
    assert (len(kept), kept[0].message.ticket) == (SET_ASIDE_LIMIT, "ticket3")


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


def test_a_post_has_one_holder_until_its_lease_lapses(bus):
    assert bus.claim("monitor", "a")
    assert not bus.claim("monitor", "b")
    assert bus.claim("other", "b")
    bus.lease = SHORT
    assert bus.claim("monitor", "a")
    bus.lease = LONG
    wait_until(lambda: bus.claim("monitor", "b"))
    assert not bus.claim("monitor", "a")


def test_settings_are_shared_and_deleted(bus):
    assert bus.setting("x") is None
    bus.set_setting("x", b"1")
    bus.set_setting("empty", b"")
    assert (bus.setting("x"), bus.setting("empty")) == (b"1", b"")
    for _ in range(2):
        bus.set_setting("x", None)
        assert bus.setting("x") is None


def test_a_secure_cluster_passes_the_check_from_any_node(cluster):
    for node in cluster.nodes:
        bus = RedisBus(node.url)
        bus.check()
        assert bus.addresses() == sorted(("127.0.0.1", each.port) for each in cluster.nodes)


@pytest.mark.parametrize("change", ["-cluster|slots", "resetkeys ~{oddflow}:*"])
def test_every_master_of_a_cluster_is_checked(cluster, change):
    seed, _, other = cluster.nodes
    changed = seed if "slots" in change else other
    changed.grant(*change.split())
    try:
        with pytest.raises(SettingsError, match=f"{changed.port} does not give this user enough"):
            RedisBus(seed.url).check()
    finally:
        changed.grant(*RIGHTS)
