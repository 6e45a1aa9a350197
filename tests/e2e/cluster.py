"""A real etcd and kube-apiserver on loopback. No kubelet runs, so tests write the pods' status."""

import json
import os
import ssl
import subprocess
from contextlib import ExitStack
from http.client import HTTPSConnection
from pathlib import Path
from uuid import uuid4

import yaml

import crds
from processes import Process, free_port, wait_for

CHART = Path(__file__).parents[2] / "manifests/chart"
RBAC = "rbac.authorization.k8s.io"
CLUSTER_KINDS = {"Namespace", "CustomResourceDefinition", "ClusterRole", "ClusterRoleBinding"}


def tool(name):
    return str(Path(os.environ["USHER_KUBERNETES_BIN"]) / name)


def manifest(api_version, kind, name, **fields):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **fields}


class Cluster(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.port, self.server = folder, free_port(), None
        self.ca_file = folder / "apiserver.crt"
        self.admin = uuid4().hex
        (folder / "tokens.csv").write_text(f"{self.admin},admin,admin,system:masters\n")
        subprocess.run(["openssl", "genrsa", "-out", folder / "accounts.key"], check=True)
        self.etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        with ExitStack() as started:
            etcd = [f"--data-dir={folder}/etcd", f"--initial-cluster=default={peer}"]
            etcd += [f"--{kind}-client-urls={self.etcd}" for kind in ("listen", "advertise")]
            etcd += [f"--{kind}-peer-urls={peer}" for kind in ("listen", "initial-advertise")]
            started.enter_context(Process(tool("etcd"), *etcd))
            started.callback(self.stop)
            self.start()
            self.install(crds.POOL, *crds.optional_kinds(crds.OLD_GROUP))
            self.enter_context(started.pop_all())

    def start(self):
        key = self.folder / "accounts.key"
        self.server = Process(
            tool("kube-apiserver"),
            *(f"--etcd-servers={self.etcd}", f"--cert-dir={self.folder}"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
            *(f"--secure-port={self.port}", "--endpoint-reconciler-type=none"),
            *(f"--token-auth-file={self.folder}/tokens.csv", "--authorization-mode=RBAC"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            *("--service-account-issuer=usher-tests", "--service-cluster-ip-range=10.0.0.0/24"),
            "--disable-admission-plugins=ServiceAccount",
        )
        self.server.until(self.is_ready, "the API server")

    def stop(self):
        if self.server:
            with self.server:
                self.server.popen.kill()
        self.server = None

    def is_ready(self):
        try:
            return self.request("GET", "/readyz")[0] == 200
        except OSError:
            return False

    def request(self, method, path, body=None, content_type="application/json"):
        trust = ssl.create_default_context(cafile=self.ca_file)
        connection = HTTPSConnection("127.0.0.1", self.port, context=trust, timeout=30)
        headers = {"authorization": f"Bearer {self.admin}", "content-type": content_type}
        try:
            connection.request(method, path, body and json.dumps(body), headers)
            reply = connection.getresponse()
            assert "PodSecurity" not in reply.headers.get("warning", ""), reply.headers["warning"]
            return reply.status, reply.read()
        finally:
            connection.close()

    def call(self, *arguments):
        status, text = self.request(*arguments)
        assert status < 300, text
        return json.loads(text)

    def path_of(self, item, namespace=None):
        root = "/api/v1" if item["apiVersion"] == "v1" else f"/apis/{item['apiVersion']}"
        scope = "" if item["kind"] in CLUSTER_KINDS else f"/namespaces/{namespace}"
        return f"{root}{scope}/{item['kind'].lower()}s/{item['metadata']['name']}"

    def apply(self, item, namespace=None, part=""):
        path = f"{self.path_of(item, namespace)}{part}?fieldManager=tests{len(part)}&force=true"
        return self.call("PATCH", path, item, "application/apply-patch+yaml")

    def install(self, *definitions):
        for definition in definitions:
            self.apply(definition)
            spec = definition["spec"]
            path = f"/apis/{spec['group']}/{spec['versions'][0]['name']}/{spec['names']['plural']}"
            wait_for(lambda path=path: self.request("GET", path)[0] == 200, path)


class Namespace:
    def __init__(self, cluster, folder):
        self.cluster, self.folder, self.name = cluster, folder, f"test-{uuid4().hex[:8]}"
        namespace = manifest("v1", "Namespace", self.name)
        namespace["metadata"]["labels"] = {"pod-security.kubernetes.io/warn": "restricted"}
        cluster.apply(namespace)

    def apply(self, item, part=""):
        self.cluster.apply(item, self.name, part)
        return item

    def get(self, item):
        return self.cluster.call("GET", self.cluster.path_of(item, self.name))

    def delete(self, item):
        self.cluster.call("DELETE", self.cluster.path_of(item, self.name))

    def pod(self, name, ip, ready=True, app="llm", node=None, **metadata):
        """`node` is the name and address of its node."""
        security = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
        limits = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
        containers = [{"name": "server", "image": "none", "securityContext": limits}]
        pod = manifest(
            "v1", "Pod", name, spec={"containers": containers, "securityContext": security}
        )
        pod["metadata"] |= {"labels": {"app": app}, **metadata}
        status = {"podIP": ip, "conditions": [{"type": "Ready", "status": str(ready)}]}
        if node:
            pod["spec"]["nodeName"], status["hostIP"] = node
        self.apply(pod)
        self.apply(manifest("v1", "Pod", name, status=status), "/status")
        return pod

    def pool(self, *ports, app="llm"):
        spec = {
            "selector": {"matchLabels": {"app": app}},
            "targetPorts": [{"number": port} for port in ports],
            "endpointPickerRef": {"name": "llm-usher", "port": {"number": 9002}},
        }
        return self.apply(manifest(f"{crds.POOL_GROUP}/v1", "InferencePool", "llm", spec=spec))

    def attach(self, kind, name, group=crds.OLD_GROUP, pool="llm", **spec):
        spec["poolRef"] = {"name": pool}
        return self.apply(manifest(f"{group}/v1alpha2", kind, name, spec=spec))

    def account(self, name, *rules):
        """A service account with these rights in the namespace."""
        self.apply(manifest("v1", "ServiceAccount", name))
        self.apply(manifest(f"{RBAC}/v1", "Role", name, rules=list(rules)))
        role = {"apiGroup": RBAC, "kind": "Role", "name": name}
        subjects = [{"kind": "ServiceAccount", "name": name, "namespace": self.name}]
        self.apply(manifest(f"{RBAC}/v1", "RoleBinding", name, roleRef=role, subjects=subjects))
        return name

    def token(self, account):
        if account == "admin":
            return self.cluster.admin
        path = f"/api/v1/namespaces/{self.name}/serviceaccounts/{account}/token"
        return self.cluster.call("POST", path, {"spec": {}})["status"]["token"]

    def environment(self, account, pod_name="llm-usher-7d9f8b6c5d-x2x4z"):
        """What a pod of that service account would have."""
        server = f"https://127.0.0.1:{self.cluster.port}"
        place = {"server": server, "certificate-authority": str(self.cluster.ca_file)}
        config = {
            "clusters": [{"name": "c", "cluster": place}],
            "users": [{"name": "u", "user": {"token": self.token(account)}}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "x",
        }
        path = self.folder / f"{pod_name}.kubeconfig"
        path.write_text(json.dumps(config))
        return {"KUBECONFIG": str(path), "POD_NAME": pod_name, "NAMESPACE": self.name}

    def render(self, **values):
        command = [tool("helm"), "template", "llm", CHART, "-n", self.name, "--values", "-"]
        result = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return [item for item in yaml.safe_load_all(result.stdout) if item]

    def install_chart(self, **values):
        """Applies the chart, and returns usher's arguments with the ConfigMap mounted."""
        items = {
            item["kind"]: self.apply(item) for item in self.render(**values) if is_served(item)
        }
        for name, text in (items["ConfigMap"]["data"] or {}).items():
            (self.folder / name).write_text(text)
        arguments = items["Deployment"]["spec"]["template"]["spec"]["containers"][0]["args"]
        return [argument.replace("=/config/", f"={self.folder}/") for argument in arguments]


def is_served(item):
    """The Prometheus operator's CRD is not installed."""
    return item["kind"] != "ServiceMonitor"
