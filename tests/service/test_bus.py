"""One suite for both buses, then what only Redis can do."""

import threading
import time

import pytest

from oddflow.service.bus import (
    LANES,
    SET_ASIDE_LIMIT,
    Message,
    OverloadError,
    Queue,
    UnavailableError,
)
from oddflow.service.bus.redis import RedisBus
from oddflow.settings import SettingsError
from tests.service.processes import free_port, wait_until
from tests.service.redis_server import RedisServer


def message(number=0):
    return Message(f"ticket{number}", "inbox", b"\x00\xff\r\nbody%d" % number)


def test_messages_come_once_and_in_order(bus):
    for number in range(3):
        bus.put(Queue.UPLOAD, message(number))
    taken = bus.take([Queue.UPLOAD], 2) + bus.take([Queue.UPLOAD], 2)
    assert [delivery.message for delivery in taken] == [message(0), message(1), message(2)]
    assert {delivery.attempt for delivery in taken} == {1}
    assert bus.take(LANES) == []


def test_each_queue_has_its_turn(bus):
    for queue in (Queue.FILE, Queue.FILE, Queue.QUICK, Queue.FINDINGS):
        bus.put(queue, message())
    assert [delivery.queue for delivery in bus.take(LANES)] == [Queue.QUICK, Queue.FILE]


def test_a_waiting_consumer_is_woken(bus):
    threading.Timer(0.05, bus.put, [Queue.TAP, message()]).start()
    (delivery,) = bus.take(LANES, wait=2)
    threading.Timer(0.05, bus.finish, [delivery, b"reply"]).start()
    assert bus.replies("inbox", wait=2) == [b"reply"]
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
    bus.put(Queue.FILE, message())
    (slow,) = bus.take(LANES)
    assert bus.reclaim(LANES) is None
    second = wait_until(lambda: bus.reclaim(LANES))
    assert (second.message, second.attempt) == (message(), 2)
    assert bus.reclaim(LANES) is None

    assert bus.finish(second, b"first", (Queue.FINDINGS, b"odd"))
    assert not bus.finish(slow, b"late", (Queue.FINDINGS, b"odd"))
    assert bus.replies("inbox") == [b"first"]
    (finding,) = bus.take([Queue.FINDINGS], 5)
    assert (finding.message.ticket, finding.message.body) == ("ticket0", b"odd")


def test_renewing_keeps_a_lease_and_releasing_ends_it(bus):
    bus.put(Queue.UPLOAD, message())
    (delivery,) = bus.take(LANES)
    time.sleep(bus.lease * 1.1)
    bus.renew([delivery])
    assert bus.reclaim(LANES) is None
    bus.release(delivery)
    assert bus.reclaim(LANES).attempt == 2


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
    wait_until(lambda: bus.members() == [])


def test_settings_are_shared(bus):
    assert bus.setting("x") is None
    bus.set_setting("x", b"1")
    assert bus.setting("x") == b"1"


def round_trip(bus):
    bus.put(Queue.TAP, message())
    (delivery,) = bus.take(LANES, wait=1)
    bus.renew([delivery])
    bus.announce("a", b"A")
    assert bus.members() == [b"A"]
    assert bus.reclaim(LANES) is None
    assert bus.finish(delivery, b"reply", (Queue.FINDINGS, b"odd"))
    assert bus.replies("inbox", wait=1) == [b"reply"]


def test_the_bus_comes_back_after_redis_restarts(own_redis):
    bus = RedisBus(own_redis.url)
    entry = bus.put(Queue.FILE, message())
    (before,) = bus.take(LANES)
    own_redis.stop()
    with pytest.raises(UnavailableError):
        bus.take(LANES)
    own_redis.start()
    assert not bus.holds(Queue.FILE, entry)
    assert not bus.finish(before, b"stale")
    round_trip(bus)


def test_a_redis_out_of_memory_is_overload(own_redis):
    own_redis.client().config_set("maxmemory", 1)
    with pytest.raises(OverloadError):
        RedisBus(own_redis.url).put(Queue.UPLOAD, message())


def test_no_command_crosses_cluster_slots(program, tmp_path):
    options = ["--cluster-enabled", "yes", "--cluster-port", str(free_port())]
    with RedisServer(program("redis-server"), tmp_path, *options) as server:
        node = server.client()
        node.execute_command("CLUSTER ADDSLOTSRANGE", 0, 16383)
        wait_until(lambda: node.cluster("info")["cluster_state"] == "ok")
        round_trip(RedisBus(server.url))


def test_a_password_works_and_is_never_shown(program, tmp_path):
    with RedisServer(program("redis-server"), tmp_path, password="s3cret") as server:
        round_trip(RedisBus(server.url))
        with pytest.raises(SettingsError, match="refused the login") as refused:
            RedisBus(server.url.replace("s3cret", "s3cret2")).check()
    with pytest.raises(UnavailableError) as away:
        RedisBus(server.url).members()
    assert "s3cret" not in f"{refused.value} {away.value}"


@pytest.mark.parametrize(
    "url",
    [
        "redis://:s3cret/x@127.0.0.1:1",
        "redis://:1#s3cret@127.0.0.1:1",
        "redis://:1?s3cret@127.0.0.1:1",
        "http://:s3cret@127.0.0.1:1",
        ":s3cret@127.0.0.1:1",
    ],
)
def test_a_bad_url_is_refused_without_quoting_it(url):
    with pytest.raises(SettingsError, match="must look like") as refused:
        RedisBus(url)
    assert "s3cret" not in str(refused.value)
