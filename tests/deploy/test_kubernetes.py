"""The manifests, as `kubectl kustomize` builds them with every component, and as an API server
takes them.
"""

import re
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from oddflow.cli import deploy
from oddflow.service.bus import Message, Queue
from oddflow.service.bus.redis import RedisBus
from oddflow.service.capture.tap import FLUSH_SECONDS
from tests.conftest import ROOT
from tests.deploy.cluster import api_server
from tests.deploy.files import DEPLOY, gib_for, image_environment, output_of, parse
from tests.service.processes import environment
from tests.service.redis_server import RedisServer

APPLICATION = """
apiVersion: apps/v1
kind: Deployment
metadata: {name: %s, labels: {oddflow/capture: "%s"}}
spec:
  selector: {matchLabels: {app: shop}}
  template:
    metadata: {labels: {app: shop}}
    spec:
      containers: [{name: shop, image: shop}]
"""


@pytest.fixture(scope="module")
def objects(program, tmp_path_factory):
    """By kind and name. Those of a made-up application come from a kustomization of its own."""
    folder = shutil.copytree(DEPLOY / "kubernetes", tmp_path_factory.mktemp("kustomize") / "ours")
    top = folder / "kustomization.yaml"
    top.write_text(top.read_text().replace("# - ", "- "))
    theirs = folder.with_name("theirs")
    theirs.mkdir()
    shops = [APPLICATION % ("shop", "true"), APPLICATION % ("other", "false")]
    (theirs / "shops.yaml").write_text("---".join(shops))
    (theirs / "kustomization.yaml").write_text(
        "resources: [shops.yaml]\ncomponents: [../ours/sidecar]"
    )
    built = [output_of(program("kubectl"), "kustomize", each) for each in (folder, theirs)]
    found = yaml.safe_load_all("---\n".join(built))
    return {(each["kind"], each["metadata"]["name"]): each for each in found}


@pytest.fixture(scope="module")
def pods(objects):
    templates = {
        name: each["spec"]["template"]
        for (kind, name), each in objects.items()
        if kind in ("Deployment", "StatefulSet", "DaemonSet")
    }
    assert "initContainers" not in templates.pop("other")["spec"]
    return templates


def container_of(pod):
    [container] = pod["spec"].get("initContainers") or pod["spec"]["containers"]
    return container


def selects(selector, pod):
    return selector.get("matchLabels", {}).items() <= pod["metadata"]["labels"].items()


def test_each_role_parses_and_listens_where_its_probes_ask(objects, pods, monkeypatch):
    for name in ("gateway", "worker", "capture", "shop"):
        container, variables = container_of(pods[name]), image_environment()
        for source in container.get("envFrom", []):
            variables |= objects["ConfigMap", source["configMapRef"]["name"]]["data"]
        variables |= {variable["name"]: "from-elsewhere" for variable in container["env"]}
        values = parse(container["args"], variables, monkeypatch)
        assert values["token"] and values["redis"]
        [port] = container["ports"]
        assert port["containerPort"] == (values.get("port") or values["metrics_port"])
        probes = [probe["httpGet"] for key, probe in container.items() if key.endswith("Probe")]
        assert {probe["port"] for probe in probes} in ({port["name"]}, {port["containerPort"]})
        monitor = objects["PodMonitor", "sidecars" if name == "shop" else "roles"]["spec"]
        assert selects(monitor["selector"], pods[name])
        assert monitor["podMetricsEndpoints"][0]["port"] == port["name"]


def test_every_pod_is_confined_and_limited(pods):
    for name, pod in pods.items():
        container = container_of(pod)
        context = container["securityContext"]
        assert context["readOnlyRootFilesystem"] and not context["allowPrivilegeEscalation"]
        assert context["capabilities"]["drop"] == ["ALL"]
        assert container["resources"]["limits"]["memory"] and container["livenessProbe"]
        assert container["imagePullPolicy"] == "Always"  # the tags move
        if container.get("command") != ["oddflow-tap"]:
            assert pod["spec"]["securityContext"]["runAsNonRoot"]
        if name != "shop":
            assert pod["spec"]["enableServiceLinks"] is False
    worker = container_of(pods["worker"])
    assert worker["image"] == "example.org/oddflow:cuda"
    assert worker["resources"]["limits"]["nvidia.com/gpu"] == 1


def test_each_role_has_the_memory_that_the_manual_asks_for_and_time_to_stop(pods):
    for name in ("gateway", "worker", "capture", "shop"):
        container = container_of(pods[name])
        limit = int(container["resources"]["limits"]["memory"].removesuffix("Gi"))
        assert limit > gib_for(container["args"][0])
        assert (
            name == "shop"
            or pods[name]["spec"]["terminationGracePeriodSeconds"] > 2 * FLUSH_SECONDS
        )


def test_the_secret_is_not_here_and_has_every_key_that_is_used(objects):
    assert "Secret" not in {kind for kind, _ in objects}
    keys = set(re.findall(r"key: (\S+)", yaml.safe_dump(list(objects.values()))))
    assert keys - {"nvidia.com/gpu"} == set(deploy.NAMES) - {"grafana_password"}


def test_services_and_policies_find_their_pods(objects, pods):
    for name in ("redis", "gateway"):
        service = objects["Service", name]["spec"]
        selector = {"matchLabels": dict(service["selector"])}
        if name == "gateway":  # only one replica has the deployment's state folder
            assert selector["matchLabels"].pop("statefulset.kubernetes.io/pod-name") == "gateway-0"
        assert [each for each, pod in pods.items() if selects(selector, pod)] == [name]
        assert service["ports"][0]["targetPort"] == container_of(pods[name])["ports"][0]["name"]
    policy = objects["NetworkPolicy", "redis"]["spec"]
    assert selects(policy["podSelector"], pods["redis"])
    for name in ("gateway", "worker", "shop"):
        assert any(
            selects(peer["podSelector"], pods[name]) for peer in policy["ingress"][0]["from"]
        )


def test_capture_runs_on_tainted_nodes_and_cilium_admits_them_alone(objects, pods):
    assert pods["capture"]["spec"]["tolerations"] == [{"operator": "Exists"}]
    policy = objects["CiliumNetworkPolicy", "redis-from-nodes"]["spec"]
    assert selects(policy["endpointSelector"], pods["redis"])
    assert policy["ingress"][0]["fromEntities"] == ["host", "remote-node"]
    assert "ingress" not in objects["NetworkPolicy", "redis-from-nodes"]["spec"]


def test_the_manuals_commands_install_on_a_plain_cluster(objects, program, tmp_path):
    manual = (ROOT / "docs" / "deploying.md").read_text().partition("\n## Kubernetes\n")[2]
    commands = re.search(r"```sh\n(.*?)kubectl [^\n]*port-forward", manual, re.DOTALL)[1]
    with api_server(program, tmp_path) as kubeconfig:
        variables = environment(KUBECONFIG=str(kubeconfig), HOME=str(tmp_path))
        variables["PATH"] = f"{Path(sys.executable).parent}:{variables['PATH']}"

        def kubectl(*words, **options):
            return output_of("kubectl", "--warnings-as-errors", *words, env=variables, **options)

        output_of("sh", "-ec", commands, cwd=ROOT, env=variables)
        listed = kubectl("get", "-noddflow", "deploy,sts,ds,netpol", "-oyaml")
        assert "nvidia" not in listed and "ipBlock" not in listed
        for each in yaml.safe_load(listed)["items"]:
            if template := each["spec"].get("template"):
                name = template["metadata"]["name"] = each["metadata"]["name"]
                for claim in each["spec"].get("volumeClaimTemplates", []):
                    template["spec"]["volumes"].append({"name": claim["metadata"]["name"]})
                pod = yaml.safe_dump({"apiVersion": "v1", "kind": "Pod", **template})
                kubectl("create", "-noddflow", "-f-", "--dry-run=server", input=pod)
                if name != "capture":  # the others need no privileged namespace
                    kubectl("create", "-ndefault", "-f-", "--dry-run=server", input=pod)
        built_in = [
            each
            for each in objects.values()
            if each["apiVersion"] in ("v1", "apps/v1", "networking.k8s.io/v1")
        ]
        kubectl("apply", "-noddflow", "-f-", input=yaml.safe_dump_all(built_in))
        assert "nvidia" in kubectl("get", "-noddflow", "deploy/worker", "-oyaml")


def test_keda_reads_the_number_of_unfinished_batches(objects, program, tmp_path):
    scaling = objects["ScaledObject", "worker"]["spec"]
    assert scaling["minReplicaCount"] >= 1
    assert Queue.TAP in {trigger["name"] for trigger in scaling["triggers"]}
    with RedisServer(program("redis-server"), tmp_path) as server:
        bus = RedisBus(server.url)
        for trigger in scaling["triggers"]:
            queue, settings = Queue(trigger["name"]), trigger["metadata"]
            assert "consumerGroup" not in settings  # only then does KEDA go by XLEN
            for number in range(5):
                bus.put(queue, Message(f"{queue}{number}", "inbox", b"body"))
            bus.ack(bus.take([queue], 2)[1])
            assert server.client().xlen(settings["stream"]) == 4
