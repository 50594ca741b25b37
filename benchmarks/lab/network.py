"""The lab's hosts and servers. No namespace has a link to the machine's own network."""

import os
import subprocess
import time
from pathlib import Path

HOME = "10.20.0.0/24"
GATEWAY, FILES, BACKUP = "10.20.0.1", "10.20.0.10", "10.20.0.11"
CLIENTS = ["admin", *(f"ws{number}" for number in range(1, 11))]
SITES = [f"{word}.example" for word in ("news", "search", "docs", "shop", "maps", "video", "bank")]
SITES += [f"{word}.test" for word in ("forum", "wiki", "weather", "code", "travel")]
# Every domain has an address of its own, in one network, as at a hosting company.
DOMAINS = [*SITES, "mail.example", "cdn.example", "recipes.test"]
DOMAINS += ["example.net", "metrics-sync.test", "helpdesk.test", "example.org"]
ADDRESSES = {domain: f"203.0.113.{10 + place}" for place, domain in enumerate(DOMAINS)}

NGINX = """
daemon off; user root; pid {dir}/{name}.pid; error_log /dev/null; events {{}}
http {{
  access_log off; client_body_temp_path {dir}/body; client_max_body_size 0;
  keepalive_timeout 75; keepalive_requests 10000;
  ssl_certificate {dir}/cert.pem; ssl_certificate_key {dir}/key.pem;
  ssl_protocols TLSv1.2 TLSv1.3;
  server {{ listen 80; listen 443 ssl http2; root {dir}/www; location /in/ {{ dav_methods PUT; }} }}
}}
"""
SAMBA = """
[global]
smb ports = 445
load printers = no
map to guest = bad user
guest account = root
{folders}
[share]
path = {dir}/www
guest ok = yes
"""
SAMBA_FOLDERS = ("private dir", "lock dir", "state directory", "cache directory", "pid directory")
LEASE_SCRIPT = """#!/bin/sh
[ "$1" = bound ] || exit 0
ip -4 address flush dev eth0
ip address add "$ip/24" broadcast + dev eth0
ip route replace default via "$router"
"""


class Network:
    def __init__(self, folder):
        self.dir, self._prefix = Path(folder), f"oddlab{os.getpid()}-"
        self._hosts = []

    def __enter__(self):
        try:
            self._build()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for name in (self._prefix + host for host in self._hosts):
            kill = f"ip netns pids {name} | xargs -r kill -9"
            subprocess.run(f"{kill}; ip netns del {name}; rm -rf /etc/netns/{name}", shell=True)

    def start(self, host, command, **options):
        words = ["ip", "netns", "exec", self._prefix + host, "sh", "-c", command]
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        environment = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "HOME": str(self.dir)}  # no proxy
        return subprocess.Popen(
            words, cwd=self.dir, env=environment, start_new_session=True, **quiet | options
        )

    def run(self, host, command, check=False):
        if self.start(host, command).wait() and check:
            raise RuntimeError(f"{host}: {command}")

    def address(self, host):
        listing = self.start(host, "ip -4 -o address show eth0", stdout=subprocess.PIPE, text=True)
        return listing.communicate()[0].split()[3].partition("/")[0]

    def lease(self, host, wanted=None):
        asked = f"-r {wanted}" if wanted else ""
        self.run(host, f"busybox udhcpc -qn -i eth0 -s ./lease -x hostname:{host} {asked}", True)

    def plug_in(self, host, address=None):
        self._add(host)
        peer = f"peer name eth0 netns {self._prefix}{host}"
        self.run("switch", f"ip link add {host} up master lan type veth {peer}", True)
        self.run(host, "ip link set eth0 up", True)
        if not address:
            return self.lease(host)
        return self.run(host, f"ip address add {address}/24 dev eth0", True)

    def file_server(self, name):
        folders = [*SAMBA_FOLDERS, "ncalrpc dir"]
        (self.dir / name).mkdir(exist_ok=True)
        settings = "\n".join(f"{folder} = {self.dir / name}" for folder in folders)
        (self.dir / f"{name}.smb").write_text(SAMBA.format(dir=self.dir, folders=settings))
        return self.start(name, f"exec smbd -F --no-process-group -l {name} -s {name}.smb")

    def web_server(self, name):
        (self.dir / f"{name}.conf").write_text(NGINX.format(dir=self.dir, name=name))
        return self.start(name, f"exec nginx -c {self.dir}/{name}.conf")

    def _add(self, host):
        subprocess.run(["ip", "netns", "add", self._prefix + host], check=True)
        self._hosts.append(host)
        settings = Path("/etc/netns", self._prefix + host)
        settings.mkdir(parents=True)
        (settings / "resolv.conf").write_text(f"nameserver {GATEWAY}\n")
        self.run(host, "ip link set lo up", True)

    def _build(self):
        self._write_files()
        self._add("switch")
        self.run("switch", "ip link add lan up type bridge", True)
        for host, address in (("gateway", GATEWAY), ("files", FILES), ("backup", BACKUP)):
            self.plug_in(host, address)
        self._add("internet")
        uplink = f"ip link add wan up type veth peer name eth0 netns {self._prefix}internet"
        forward = "echo 1 > /proc/sys/net/ipv4/ip_forward"
        self.run("gateway", f"{uplink}; ip address add 203.0.113.1/24 dev wan; {forward}", True)
        for address in ADDRESSES.values():
            self.run("internet", f"ip address add {address}/24 dev eth0", True)
        self.run("internet", "ip link set eth0 up; ip route add default via 203.0.113.1", True)
        names = ADDRESSES | {"files.corp.internal": FILES, "backup.corp.internal": BACKUP}
        answers = " ".join(f"--address=/{name}/{address}" for name, address in names.items())
        self.start(
            "gateway",
            "exec dnsmasq -k -C /dev/null -u root -x dnsmasq.pid -R -h -i eth0 --no-ping -K "
            f"-l {self.dir}/leases -F 10.20.0.100,10.20.0.200,1h --local=/#/ {answers}",
        )
        self.web_server("internet")
        self.file_server("backup")
        self.servers = [self.web_server("files"), self.file_server("files")]
        for host in "files", "backup":
            settings = f"-o AuthorizedKeysFile={self.dir}/id.pub -o StrictModes=no -o PidFile=none"
            self.start(host, f"exec /usr/sbin/sshd -D -f /dev/null -h {self.dir}/id {settings}")
        time.sleep(3)

    def _write_files(self):
        Path("/run/sshd").mkdir(exist_ok=True)
        (self.dir / "www" / "in").mkdir(parents=True)
        for page in range(20):
            (self.dir / "www" / str(page)).write_bytes(os.urandom(int(300 * 1.45**page)))
        (self.dir / "lease").write_text(LEASE_SCRIPT)
        (self.dir / "lease").chmod(0o755)
        for command in (
            "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=lab -keyout key.pem -out cert.pem",
            "ssh-keygen -q -t ed25519 -N '' -f id",
            "truncate -s 200000000 archive",
        ):
            subprocess.run(command, shell=True, cwd=self.dir, check=True, capture_output=True)
