"""Real Redis servers on free loopback ports. Unless told to, they keep nothing across a restart."""

import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from urllib.parse import quote, urlencode

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from oddflow.service.bus import WORKER_QUEUES, Message, Queue
from tests.service.processes import wait_until

# The ACL rules that docs/service.md gives.
RIGHTS = (
    *("~{oddflow*", "+@stream", "+@list", "+@hash", "+get", "+set", "+del", "+expire"),
    *("+eval", "+time", "+info", "+select", "+asking", "+cluster|slots", "+client|info"),
)
SLOTS = 16_384
_reservations = []


def reserved_port():
    """Linux gives it to nobody else, even while its server is down. Elsewhere it is only free."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    port = holder.getsockname()[1]
    if sys.platform == "linux":
        _reservations.append(holder)
    else:
        holder.close()
    return port


def message(number=0, size=None):
    body = b"\x00\xff\r\nbody%d" % number
    return Message(f"batch{number}", "inbox", body if size is None else body.ljust(size)[:size])


def replies(bus, inbox, wait=0):
    return [ack.reply for ack in bus.acks(inbox, wait)]


def round_trip(bus):
    """Everything that the roles do with a batch, on an empty bus."""
    bus.announce("a", b"A")
    assert bus.members() == [b"A"]
    bus.set_setting("x", None)
    assert bus.set_default("x", b"1") == bus.setting("x") == b"1"
    entry = bus.put(Queue.TAP, message())
    (delivery,) = bus.take(WORKER_QUEUES, wait=1)
    bus.renew([delivery])
    assert bus.holds(Queue.TAP, entry)
    assert bus.reclaim(WORKER_QUEUES) is None
    assert bus.ack(delivery, b"reply", (Queue.MONITOR, b"odd"))
    assert replies(bus, "inbox", wait=1) == [b"reply"]
    (scored,) = bus.take([Queue.MONITOR])
    assert scored.message.body == b"odd"
    assert bus.ack(scored)
    assert replies(bus, "inbox") == [b""]


@contextmanager
def relay(ports, pause=0.0, host="127.0.0.1"):
    """Yields a port that leads to `ports[0]`, pausing after every 64 KiB that goes that way."""

    def carry(source, sink, pause):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
                time.sleep(pause * len(data) / (1 << 16))

    def accept():
        with suppress(OSError):
            while True:
                near = sockets.enter_context(listener.accept()[0])
                far = sockets.enter_context(socket.create_connection((host, ports[0])))
                for ends in ((near, far, pause), (far, near, 0)):
                    threading.Thread(target=carry, args=ends, daemon=True).start()

    with ExitStack() as sockets, socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield listener.getsockname()[1]
        listener.shutdown(socket.SHUT_RDWR)


class Certificates:
    """A CA, and a certificate from it for 127.0.0.1 that suits both a server and a client."""

    def __init__(self, openssl, folder):
        self.ca, self.certificate, self.key = (
            str(folder / name) for name in ("ca.pem", "certificate.pem", "key.pem")
        )
        ca_key = str(folder / "ca-key.pem")

        def make(name, certificate, key, *options):
            command = [openssl, "req", "-x509", "-nodes", "-newkey", "ec", "-subj", f"/CN={name}"]
            command += ["-pkeyopt", "ec_paramgen_curve:P-256", "-out", certificate, "-keyout", key]
            subprocess.run([*command, *options], check=True, capture_output=True)

        make("test CA", self.ca, ca_key, "-addext", "keyUsage=critical,keyCertSign")
        make(
            *("redis", self.certificate, self.key, "-CA", self.ca, "-CAkey", ca_key),
            *("-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"),
        )

    @property
    def options(self):
        return {"ssl_ca_certs": self.ca, "ssl_certfile": self.certificate, "ssl_keyfile": self.key}


class RedisServer:
    """With `user`, the URL has that user's few rights, and `client()` still has them all."""

    def __init__(self, program, folder, *options, password=None, user=None, tls=None):
        self.port = reserved_port()
        self._log = folder / f"redis-{self.port}.log"
        self._password, self._user, self._tls = password, user, tls
        login = f"{user or ''}:{quote(password, safe='')}@" if password else ""
        self.url = f"redis{'s' if tls else ''}://{login}127.0.0.1:{self.port}"
        self._command = [program, "--bind", "127.0.0.1", "--save", "", "--dir", str(folder)]
        self._command += ["--requirepass", password or "", "--repl-diskless-sync-delay", "0"]
        if tls:
            self.url += f"?{urlencode(tls.options)}"
            self._command += ["--port", "0", "--tls-port", str(self.port), "--tls-cluster", "yes"]
            self._command += ["--tls-cert-file", tls.certificate, "--tls-key-file", tls.key]
            self._command += ["--tls-ca-cert-file", tls.ca]
        else:
            self._command += ["--port", str(self.port)]
        self._command += options

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def client(self):
        tls = {"ssl": True, **self._tls.options} if self._tls else {}
        retry = Retry(NoBackoff(), 0)
        return redis.Redis("127.0.0.1", self.port, password=self._password, retry=retry, **tls)

    def run(self, *command):
        return self.client().execute_command(*command)

    def grant(self, *rules):
        self.run("ACL SETUSER", self._user, *rules)

    def start(self, *options, wait=True):
        with self._log.open("wb") as log:
            self._process = subprocess.Popen([*self._command, *options], stdout=log)
        if wait:
            wait_until(self._answers, 60)
        if self._user:
            self.grant("on", f">{self._password}", *RIGHTS)

    def stop(self):
        self._process.kill()
        self._process.wait()

    @contextmanager
    def frozen(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def _answers(self):
        assert self._process.poll() is None, self._log.read_text()
        try:
            return self.client().ping()
        except redis.ConnectionError:
            return False


class RedisCluster:
    """Three masters, and with `replicas` one for each. None is promoted until a test says so."""

    def __init__(self, program, folder, replicas=False, **login):
        self._stack = ExitStack()
        self._links = [reserved_port() for _ in range(6 if replicas else 3)]
        self.nodes = []
        for link in self._links:
            (own := folder / str(link)).mkdir()
            options = ["--cluster-enabled", "yes", "--cluster-port", str(link)]
            options += ["--cluster-node-timeout", "600000"]
            self.nodes.append(RedisServer(program, own, *options, **login))
        self.masters = self.nodes[:3]
        self.replicas = dict(zip(self.masters, self.nodes[3:], strict=False))

    def __enter__(self):
        with ExitStack() as stack:
            for node in self.nodes:
                stack.enter_context(node)
            self._join()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def owner(self, key):
        for master in self.masters:
            with suppress(redis.exceptions.MovedError):
                master.run("EXISTS", key)
                return master
        raise LookupError(key)

    def fail_over(self, master):
        """Kill it once its replica has everything. Returns the step that promotes the replica."""
        replica = self.replicas[master]
        offset = master.client().info("replication")["master_repl_offset"]
        wait_until(lambda: replica.client().info("replication")["master_repl_offset"] >= offset)
        master.stop()
        self.masters[self.masters.index(master)] = replica
        return lambda: replica.run("CLUSTER FAILOVER", "TAKEOVER")

    def _join(self):
        for number, master in enumerate(self.masters):
            slots = [slot for slot in range(SLOTS) if slot * 3 // SLOTS == number]
            master.run("CLUSTER SET-CONFIG-EPOCH", number + 1)
            master.run("CLUSTER ADDSLOTSRANGE", slots[0], slots[-1])
        for number, node in enumerate(self.nodes):
            for other, link in list(zip(self.nodes, self._links, strict=True))[:number]:
                node.run("CLUSTER MEET", "127.0.0.1", other.port, link)
        for node in self.nodes:
            wait_until(lambda node=node: node.run("CLUSTER INFO")["cluster_state"] == "ok", 60)
        for master, replica in self.replicas.items():
            replica.run("CLUSTER REPLICATE", master.run("CLUSTER MYID"))
        for replica in self.replicas.values():
            state = replica.client().info
            wait_until(lambda state=state: state("replication")["master_link_status"] == "up", 60)
