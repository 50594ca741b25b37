"""A real Kubernetes API server on loopback. It has no nodes or controllers, so no pod runs."""

import json
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from secrets import token_hex

import httpx

from tests.deploy.files import output_of
from tests.service.processes import START_SECONDS, free_port, wait_until

# As on a hardened cluster: a namespace admits only confined pods unless its label says otherwise.
ADMISSION = """
apiVersion: apiserver.config.k8s.io/v1
kind: AdmissionConfiguration
plugins:
  - name: PodSecurity
    configuration:
      apiVersion: pod-security.admission.config.k8s.io/v1
      kind: PodSecurityConfiguration
      defaults: {enforce: restricted}
"""


@contextmanager
def api_server(program, folder):
    """Yields the path of a kubeconfig."""
    store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port, token = free_port(), token_hex()
    url, log = f"https://127.0.0.1:{port}", folder / "log"
    (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
    (folder / "admission").write_text(ADMISSION)
    output_of(program("openssl"), "genrsa", "-out", folder / "key", "2048")
    etcd = [program("etcd"), "--data-dir=data", f"--listen-peer-urls={peer}"]
    etcd += [f"--listen-client-urls={store}", f"--advertise-client-urls={store}"]
    server = [program("kube-apiserver"), f"--etcd-servers={store}", f"--secure-port={port}"]
    server += ["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--cert-dir=."]
    server += ["--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.96.0.0/24"]
    server += ["--token-auth-file=tokens", "--admission-control-config-file=admission"]
    server += ["--service-account-key-file=key", "--service-account-signing-key-file=key"]
    server += [f"--service-account-issuer={url}", "--disable-admission-plugins=ServiceAccount"]
    config = {
        "clusters": [{"name": "a", "cluster": {"server": url, "insecure-skip-tls-verify": True}}],
        "users": [{"name": "a", "user": {"token": token}}],
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        "current-context": "a",
    }
    (folder / "kubeconfig").write_text(json.dumps(config))
    headers = {"Authorization": f"Bearer {token}"}

    def ready():
        assert process.poll() is None, log.read_text()[-3000:]
        with suppress(httpx.TransportError):
            return http.get(f"{url}/readyz").is_success

    with ExitStack() as stack, httpx.Client(headers=headers, verify=False, trust_env=False) as http:
        output = stack.enter_context(log.open("wb"))
        for command in (etcd, server):
            process = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)
            stack.callback(process.wait)
            stack.callback(process.kill)
        wait_until(ready, START_SECONDS, 0.25)
        yield folder / "kubeconfig"
