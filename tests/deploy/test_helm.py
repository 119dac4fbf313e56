"""The chart, rendered by the real helm, against the schemas and the plain manifests."""

import base64
import json
import os
import signal
import subprocess
from copy import deepcopy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import bcrypt
import kubernetes_validate
import pytest
import yaml

from deploy.generator.alerts import PORT
from proftail.cli import main, target_arguments
from proftail.config import loader
from proftail.daemon.tailing.run_selector import build_origin
from proftail.exporters.http import web_config
from tests.control.windows.fakes import run_server
from tests.deploy.test_kubernetes import load_manifest
from tests.support.requirements import REPOSITORY, require_program

CHART = REPOSITORY / "deploy/helm/proftail"
LATEST = kubernetes_validate.utils.latest_version()
ALL_FEATURES = {
    "hostPort": True,
    "image": {"pullSecrets": [{"name": "registry"}]},
    "prune": {"enabled": True, "intervalSeconds": 0},
    "prometheusOperator": {"labels": {"release": "stack"}},
    "workloads": {
        "llama": {"container": "main"},
        "qwen": {"container": "main", "env": {"ON": 1}, "args": ["--every", 60, "--spread"]},
        "embed": {"container": "main", "runAsUser": 0, "bestEffort": True, "shmVolume": "dshm"},
    },
}


def run_helm(*arguments, values):
    command = [require_program("helm"), *arguments, CHART, "--values", "-"]
    no_cluster = os.environ | {"KUBECONFIG": os.devnull}
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True, env=no_cluster)


def render_chart(values, *arguments):
    result = run_helm("template", "proftail", *arguments, values=values)
    assert result.returncode == 0, result.stderr
    return {(d["kind"], d["metadata"]["name"]): d for d in yaml.safe_load_all(result.stdout) if d}


@pytest.fixture(scope="module")
def all_resources():
    return render_chart(ALL_FEATURES)


def test_the_chart_passes_helm_lint():
    result = run_helm("lint", values=ALL_FEATURES)
    assert result.returncode == 0, result.stdout + result.stderr


def test_by_default_it_is_the_plain_manifests_and_deletes_nothing():
    resources = render_chart({"image": {"repository": "proftail"}})
    assert len(resources) == 5
    plain = load_manifest("daemonset")["spec"]["template"]["spec"]
    assert resources["DaemonSet", "proftail"]["spec"]["template"]["spec"] == plain
    assert resources["PrometheusRule", "proftail"]["spec"] == load_manifest("prometheusrule")["spec"]
    endpoints = resources["PodMonitor", "proftail"]["spec"]["podMetricsEndpoints"]
    assert endpoints == load_manifest("podmonitor")["spec"]["podMetricsEndpoints"]


def get_daemon_arguments(resources):
    return resources["DaemonSet", "proftail"]["spec"]["template"]["spec"]["containers"][0]["args"]


def get_scrape_credentials(resources):
    return resources["PodMonitor", "proftail"]["spec"]["podMetricsEndpoints"][0].get("basicAuth")


def test_by_default_the_daemon_requires_the_password_that_prometheus_sends(all_resources, tmp_path):
    pod = all_resources["DaemonSet", "proftail"]["spec"]["template"]["spec"]
    (volume,) = (volume for volume in pod["volumes"] if "secret" in volume)
    (mount,) = (mount for mount in pod["containers"][0]["volumeMounts"] if mount["name"] == volume["name"])
    assert main.parse_command(*get_daemon_arguments(all_resources)).web_config_file == f"{mount['mountPath']}/web.yml"
    (tmp_path / "web.yml").write_bytes(
        base64.b64decode(all_resources["Secret", volume["secret"]["secretName"]]["data"]["web.yml"])
    )
    credentials = {
        field: base64.b64decode(all_resources["Secret", reference["name"]]["data"][reference["key"]])
        for field, reference in get_scrape_credentials(all_resources).items()
    }
    users = web_config.load_web_config(tmp_path / "web.yml").users
    assert bcrypt.checkpw(credentials["password"], users[credentials["username"].decode()])


@pytest.mark.parametrize("values", [{"authentication": {"enabled": False}}, {"config": 'web_config_file = "own.yml"'}])
def test_the_operator_can_refuse_or_replace_authentication(values):
    resources = render_chart(values)
    assert main.parse_command(*get_daemon_arguments(resources)).web_config_file is None
    assert (get_scrape_credentials(resources), len(resources)) == (None, 4)


def test_an_existing_secret_replaces_the_generated_one():
    resources = render_chart({"authentication": {"existingSecret": "own"}})
    assert (get_scrape_credentials(resources)["password"]["name"], len(resources)) == ("own", 4)


def render_upgrade(installed_resources):
    """Render the chart against a mock API server that holds `installed_resources`."""
    groups = {"v1": ["Secret", "ConfigMap"], "apps/v1": ["DaemonSet"]}
    apps_version = {"groupVersion": "apps/v1", "version": "v1"}
    responses = {
        "/version": {"major": "1", "minor": "33", "gitVersion": "v1.33.0"},
        "/api": {"kind": "APIVersions", "versions": ["v1"]},
        "/apis": {"kind": "APIGroupList", "groups": [{"name": "apps", "versions": [apps_version]}]},
    }
    for group, kinds in groups.items():
        prefix = "/api/v1" if group == "v1" else f"/apis/{group}"
        descriptions = [{"name": f"{kind.lower()}s", "kind": kind, "namespaced": True} for kind in kinds]
        responses[prefix] = {"kind": "APIResourceList", "groupVersion": group, "resources": descriptions}
        for (kind, name), resource in installed_resources.items():
            if kind in kinds:
                responses[f"{prefix}/namespaces/default/{kind.lower()}s/{name}"] = resource

    class ApiHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            response = responses.get(self.path.partition("?")[0])
            self.send_response(200 if response else 404)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(response or {}).encode())

    with run_server(ThreadingHTTPServer(("127.0.0.1", 0), ApiHandler)) as server:
        options = ["--is-upgrade", "--dry-run=server", "--disable-openapi-validation"]
        options.append(f"--kube-apiserver=http://127.0.0.1:{server.server_port}")
        return render_chart({"prometheusOperator": {"enabled": False}}, *options)


def test_an_upgrade_keeps_the_password(all_resources):
    upgraded = render_upgrade(all_resources)
    assert upgraded["Secret", "proftail-web"]["data"] == all_resources["Secret", "proftail-web"]["data"]
    assert get_daemon_arguments(upgraded) == get_daemon_arguments(all_resources)


def test_an_upgrade_of_a_release_without_authentication_adds_none():
    installed = render_chart({"authentication": {"enabled": False}})
    assert get_daemon_arguments(render_upgrade(installed)) == get_daemon_arguments(installed)


def get_sidecar(resources, workload):
    patch = yaml.safe_load(resources["ConfigMap", "proftail-sidecars"]["data"][workload])
    return patch["spec"]["template"]["spec"]["initContainers"][0]


def test_the_sidecar_keeps_the_pods_qos_class_and_user_and_avoids_eviction(all_resources):
    sidecar = get_sidecar(all_resources, "llama")
    limits = {"cpu": "250m", "memory": "512Mi"}
    assert sidecar["resources"] == {"requests": limits, "limits": limits}
    assert "runAsUser" not in sidecar["securityContext"]
    (target,) = target_arguments.load_targets(main.parse_command(*sidecar["args"]))
    assert target.get_min_free_bytes(1000) == 200


def test_a_workload_can_set_the_sidecars_user_qos_class_and_shared_memory(all_resources):
    sidecar = get_sidecar(all_resources, "embed")
    assert (sidecar["securityContext"]["runAsUser"], sidecar.get("resources")) == (0, None)
    assert {"name": "dshm", "mountPath": "/dev/shm"} in sidecar["volumeMounts"]


def test_it_can_open_the_port_that_alerts_link_to(all_resources):
    (port,) = all_resources["DaemonSet", "proftail"]["spec"]["template"]["spec"]["containers"][0]["ports"]
    assert port["hostPort"] == port["containerPort"] == PORT


def test_all_resources_match_their_schemas(all_resources):
    from cloudcoil.models.prometheus_operator import v1

    assert len(all_resources) == 6
    for (kind, _), resource in all_resources.items():
        if resource["apiVersion"].startswith("monitoring."):
            parsed = getattr(v1, kind).model_validate(resource)
            assert parsed.model_dump(by_alias=True, exclude_unset=True, mode="json") == resource
            assert resource["metadata"]["labels"]["release"] == "stack"
        else:
            for version in ("1.25", LATEST):
                kubernetes_validate.validate(resource, version, strict=True)


def test_the_prune_loop_survives_a_failure_and_handles_sigterm(all_resources, tmp_path):
    prune = all_resources["DaemonSet", "proftail"]["spec"]["template"]["spec"]["containers"][1]
    assert main.parse_command(*prune["args"]).older_than == 86400
    (tmp_path / "proftail").write_text('#!/bin/sh\necho "$@"; exit 2')
    (tmp_path / "proftail").chmod(0o755)
    path = {"PATH": f"{tmp_path}:{os.defpath}"}
    command = [*prune["command"], *prune["args"]]
    with subprocess.Popen(command, env=path, stdout=subprocess.PIPE, text=True) as loop:
        rounds = [loop.stdout.readline().split() for _ in range(2)]
        loop.terminate()
    assert rounds == [prune["args"]] * 2
    assert loop.returncode != -signal.SIGTERM  # Process 1 would ignore a signal it does not trap.


@pytest.mark.parametrize(
    ("kind", "pod_name"), [("Job", "llama-x7k2p"), ("Deployment", "llama-6d4b9c7f5-x7k2p"), ("StatefulSet", "llama-0")]
)
def test_a_patched_workload_is_valid_and_its_runs_are_labelled(all_resources, tmp_path, kind, pod_name):
    patch = yaml.safe_load(all_resources["ConfigMap", "proftail-sidecars"]["data"]["llama"])
    spec = deepcopy(patch["spec"])
    pod = spec["template"]["spec"]
    (job,), (sidecar,) = pod["containers"], pod["initContainers"]
    job["image"] = "llama"
    spec |= {} if kind == "Job" else {"selector": {"matchLabels": {"app": "llama"}}}
    spec |= {"serviceName": "llama"} if kind == "StatefulSet" else {}
    group = "batch/v1" if kind == "Job" else "apps/v1"
    workload = {"apiVersion": group, "kind": kind, "metadata": {"name": "llama"}, "spec": spec}
    for version in ("1.29", LATEST):
        kubernetes_validate.validate(workload, version, strict=True)

    (target,) = target_arguments.load_targets(main.parse_command(*sidecar["args"]))
    assert job["volumeMounts"] == sidecar["volumeMounts"]
    assert {"name": "PROF_CONFIG_PATH", "value": str(target.control_dir)} in job["env"]
    (mount,) = (volume_mount for volume_mount in job["volumeMounts"] if volume_mount["mountPath"] == target.destination)
    directory = mount["subPathExpr"].replace("$(POD_NAMESPACE)", "ml").replace("$(POD_NAME)", pod_name)
    (tmp_path / "p.toml").write_text(all_resources["ConfigMap", "proftail"]["data"]["proftail.toml"])
    (root,) = loader.load_settings(main.parse_command("serve", f"--config={tmp_path}/p.toml"), {}).dirs
    origin = build_origin("id", f"{root.path}/{directory}/{pod_name}_7_2026_ascend_pt/PROF_1", root)
    assert (origin.workload, dict(origin.labels)) == ("llama", {"namespace": "ml", "pod": pod_name})


def test_workload_values_override_the_defaults(all_resources):
    patch = yaml.safe_load(all_resources["ConfigMap", "proftail-sidecars"]["data"]["qwen"])
    pod = patch["spec"]["template"]["spec"]
    (target,) = target_arguments.load_targets(main.parse_command(*pod["initContainers"][0]["args"]))
    assert (target.every, target.spread) == (60, True)
    assert {"name": "ON", "value": "1"} in pod["containers"][0]["env"]


@pytest.mark.parametrize(
    ("workloads", "cause"), [({"llama": {"runAsUser": 1}}, "name the job's container"), ({"a/b": {}}, "use only a-z")]
)
def test_a_bad_workload_is_named(workloads, cause):
    assert cause in run_helm("template", values={"workloads": workloads}).stderr
