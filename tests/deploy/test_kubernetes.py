"""The Kubernetes files against their schemas and each other. No cluster is involved."""

import tomllib

import kubernetes_validate
import pytest
import yaml

from tests.support.requirements import REPOSITORY

DIRECTORY = REPOSITORY / "deploy/kubernetes"


def load_manifest(name):
    return yaml.safe_load((DIRECTORY / f"{name}.yaml").read_text())


@pytest.mark.parametrize("version", ["1.25", kubernetes_validate.utils.latest_version()])
def test_the_daemonset_fits_the_schema_of_kubernetes(version):
    kubernetes_validate.validate(load_manifest("daemonset"), version, strict=True)
    misspelt = load_manifest("daemonset")
    misspelt["spec"]["template"]["spec"]["nodeSelecter"] = {}
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(misspelt, version, strict=True)


@pytest.mark.parametrize("kind", ["PodMonitor", "PrometheusRule"])
def test_a_custom_resource_fits_the_schema_of_the_operator(kind):
    from cloudcoil.models.prometheus_operator import v1  # Takes seconds.

    written = load_manifest(kind.lower())
    parsed = getattr(v1, kind).model_validate(written)
    # The models drop unknown fields, so one would be missing here.
    assert parsed.model_dump(by_alias=True, exclude_unset=True, mode="json") == written


def test_the_files_agree_on_names_ports_and_paths():
    pod = load_manifest("daemonset")["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    (port,) = container["ports"]
    monitor, kustomization = load_manifest("podmonitor")["spec"], load_manifest("kustomization")
    config = tomllib.loads((DIRECTORY / "proftail.toml").read_text())
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())

    assert monitor["selector"]["matchLabels"] == pod["metadata"]["labels"]
    assert monitor["podMetricsEndpoints"][0]["port"] == port["name"]
    assert config["listen"].endswith(f":{port['containerPort']}")
    assert set(config["dirs"]) <= {mount["mountPath"] for mount in container["volumeMounts"]}
    assert container["image"] == f"proftail:{project['project']['version']}"
    assert {*kustomization["resources"], "kustomization.yaml"} == {path.name for path in DIRECTORY.glob("*.yaml")}
    assert "COPY src src\n" in (DIRECTORY / "Containerfile").read_text()
