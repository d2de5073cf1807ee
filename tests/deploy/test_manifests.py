"""Compose, Kubernetes and Slurm files: their schemas, and that their parts fit each other."""

import json
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import kubernetes_validate
import pytest
import yaml
from support.dashboards import BOARDS
from support.jobs import ROOT, need
from support.monitoring import DEPLOY, load

from rankwatch.cli.main import COMMANDS
from rankwatch.schema.settings import Address, Settings, read_settings, unknown_variables

KUBERNETES = "1.33"
JOBS = ("job", "pytorchjob", "trainjob")
LAUNCH = ["rankwatch", "exec", "--", "torchrun"]


@cache
def built(folder):
    command = [need("kustomize", "kustomize"), "build", DEPLOY / "kubernetes" / folder]
    text = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return list(yaml.safe_load_all(text.replace(": =\n", ': "="\n')))  # PyYAML reserves a bare equals sign.


def only(folder, kind):
    [found] = [resource for resource in built(folder) if resource["kind"] == kind]
    return found


def pods(value):
    """Every pod template in it, at any depth."""
    if isinstance(value, dict) and "containers" in value.get("spec", {}):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from pods(item)


def validate(resource):
    """Against the model that is generated from its kind's schema. An unknown field is an error."""
    group, _, version = resource["apiVersion"].rpartition("/")
    if group == "monitoring.coreos.com":
        from cloudcoil.models.prometheus_operator import v1, v1alpha1

        getattr({"v1": v1, "v1alpha1": v1alpha1}[version], resource["kind"]).model_validate(resource, extra="forbid")
    elif group == "trainer.kubeflow.org":
        from kubeflow_trainer_api import models

        model = getattr(models, f"Trainer{version.capitalize()}{resource['kind']}")
        assert model.from_dict(resource).to_dict() == resource, str(resource)
    elif group == "kubeflow.org":
        from kubeflow.training import ApiClient

        client, reply = ApiClient(), SimpleNamespace(data=json.dumps(resource))
        read = client.deserialize(reply, f"KubeflowOrg{version.capitalize()}{resource['kind']}")
        assert client.sanitize_for_serialization(read) == resource, str(resource)
    else:
        kubernetes_validate.validate(resource, KUBERNETES, strict=True)


@pytest.mark.parametrize("folder", [".", *JOBS])
def test_kubernetes_schemas(folder):
    assert built(folder)
    for resource in built(folder):
        validate(resource)
        part = "spec" if "spec" in resource else "metadata"
        with pytest.raises(Exception, match="misspelt"):
            validate(resource | {part: resource[part] | {"misspelt": 1}})
    for pod in pods(built(folder)):
        validate({"apiVersion": "v1", "kind": "Pod"} | pod)


@pytest.mark.parametrize("folder", JOBS)
def test_the_pod_monitor_finds_the_hub(folder):
    monitor = only(".", "PodMonitor")["spec"]
    wanted, [endpoint] = monitor["selector"]["matchLabels"].items(), monitor["podMetricsEndpoints"]
    [pod] = [pod for pod in pods(built(folder)) if wanted <= pod.get("metadata", {}).get("labels", {}).items()]
    [container] = pod["spec"]["containers"]
    environ = {variable["name"]: variable.get("value", "field") for variable in container["env"]}
    assert unknown_variables(environ) == []
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert all(re.fullmatch(r"[a-z-]{1,15}", name) for name in ports)
    assert read_settings({}, environ).listen == Address("0.0.0.0", ports[endpoint["port"]])
    assert (container.get("command") or only(folder, "TrainJob")["spec"]["trainer"]["command"])[:4] == LAUNCH
    assert container["image"] != "training-image"


def test_the_command_that_the_jobs_start_with_exists():
    assert LAUNCH[1] in {command.__name__.rpartition(".")[2] for command in COMMANDS}


def test_kubernetes_gets_the_same_rules_and_dashboards():
    assert only(".", "PrometheusRule")["spec"] == load("rules.yml")
    maps = [resource for resource in built(".") if resource["kind"] == "ConfigMap"]
    assert all(resource["metadata"]["labels"]["grafana_dashboard"] == "1" for resource in maps)
    files = {name: json.loads(text) for resource in maps for name, text in resource["data"].items()}
    assert files == {f"{board['uid']}.json": board for board in BOARDS.values()}


def test_the_compose_schema():
    command = ["check_jsonschema", "--builtin-schema", "vendor.compose-spec", DEPLOY / "compose.yaml"]
    done = subprocess.run([sys.executable, "-m", *command], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def mounted(service, inside):
    """The file in this repository that a container sees at a path."""
    mounts = [volume.split(":")[:2] for volume in service["volumes"] if volume.startswith(".")]
    [path] = [DEPLOY / ours / Path(inside).relative_to(its) for ours, its in mounts if Path(inside).is_relative_to(its)]
    return path.resolve()


def test_the_compose_services_find_their_files_and_each_other():
    services = load("compose.yaml")["services"]
    for service in services.values():
        assert re.search(r":v?\d+\.\d+\.\d+$", service["image"]) and service["network_mode"] == "host"
    prometheus, alertmanager, grafana = (services[name] for name in ("prometheus", "alertmanager", "grafana"))
    flags, alert_flags = (
        dict(flag.split("=") for flag in service["command"]) for service in (prometheus, alertmanager)
    )
    assert mounted(prometheus, flags["--config.file"]) == DEPLOY / "prometheus.yml"
    assert mounted(prometheus, flags["--web.user-assets"]) == ROOT / "docs"
    assert mounted(alertmanager, alert_flags["--config.file"]) == DEPLOY / "alertmanager.yml"

    config = load("prometheus.yml")
    assert config["alerting"]["alertmanagers"][0]["static_configs"][0]["targets"] == [
        alert_flags["--web.listen-address"]
    ]
    assert str(Settings().listen) in config["scrape_configs"][0]["static_configs"][0]["targets"]

    [source], [provider] = (
        yaml.safe_load(mounted(grafana, f"/etc/grafana/provisioning/{folder}/rankwatch.yml").read_text())[key]
        for folder, key in (("datasources", "datasources"), ("dashboards", "providers"))
    )
    assert source["url"] == f"http://{flags['--web.listen-address']}"
    assert source["jsonData"]["timeInterval"] == config["scrape_configs"][0]["scrape_interval"]
    assert mounted(grafana, provider["options"]["path"]) == ROOT / "grafana/dashboards"
    environment = grafana["environment"]
    assert mounted(grafana, environment["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]).is_file()
    assert environment["GF_SECURITY_ADMIN_PASSWORD"].startswith("${GRAFANA_PASSWORD:?")
    hosts = [
        environment["GF_SERVER_HTTP_ADDR"],
        *(f["--web.listen-address"].split(":")[0] for f in (flags, alert_flags)),
    ]
    assert (hosts, alert_flags["--cluster.listen-address"]) == (["127.0.0.1"] * 3, "")


def test_what_the_sbatch_script_hands_to_srun(tmp_path):
    from torch.distributed.run import parse_args

    srun = tmp_path / "srun"
    srun.write_text(f"#!{sys.executable}\nimport json, os, sys\nprint(json.dumps([sys.argv[1:], dict(os.environ)]))\n")
    srun.chmod(0o755)
    slurm = {"SLURM_JOB_ID": "1234567", "SLURM_JOB_NAME": "train", "SLURM_JOB_NUM_NODES": "4"}
    environment = slurm | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": str(tmp_path)}
    command = ["bash", DEPLOY / "slurm/train.sbatch", "my train.py", "--name", "a $b"]
    arguments, environ = json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)
    launch = arguments[arguments.index("rankwatch") :]
    assert launch[:4] == LAUNCH
    options = parse_args(launch[4:])
    assert (options.nnodes, options.module, options.training_script) == ("4", True, "rankwatch.run")
    assert options.training_script_args == command[2:]
    settings = read_settings({}, environ)
    assert unknown_variables(environ) == []
    assert (settings.run, settings.listen.host) == ("train-1234567", "0.0.0.0")
    assert settings.discovery_dir == str(tmp_path / "rankwatch-targets")


@pytest.mark.parametrize(("check_nodes", "status", "modules"), [("1", 1, ["check"]), ("0", 0, ["run"])])
def test_the_sbatch_script_starts_no_job_after_a_bad_check(tmp_path, check_nodes, status, modules):
    srun = tmp_path / "srun"
    srun.write_text('#!/bin/bash\necho "$*" >&2\n[[ $* != *rankwatch.check ]]\n')
    srun.chmod(0o755)
    slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "train", "SLURM_JOB_NUM_NODES": "4", "CHECK_NODES": check_nodes}
    environment = slurm | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": str(tmp_path)}
    command = ["bash", DEPLOY / "slurm/train.sbatch", "train.py"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, re.findall(r"-m rankwatch\.(\w+)", done.stderr)) == (status, modules)


def test_the_job_checks_the_nodes_and_gpus_that_it_trains_on():
    [pod] = pods(built("job"))
    [check], [trainer] = pod["spec"]["initContainers"], pod["spec"]["containers"]
    assert check["command"] == ["torchrun", "-m", "rankwatch.check"]
    assert all(check[part] == trainer[part] for part in ("image", "resources", "volumeMounts"))
    assert [each["name"] for each in check["env"] if each not in trainer["env"]] == ["PET_MASTER_PORT"]


def test_a_failed_pod_does_not_delete_the_one_with_the_verdict():
    documents = yaml.safe_load_all((ROOT / "deploy/kubernetes/job/job.yaml").read_text())
    [spec] = [each["spec"] for each in documents if each["kind"] == "Job"]
    assert spec["backoffLimitPerIndex"] == 0
    assert not {"backoffLimit", "maxFailedIndexes"} & set(spec)  # Either would end the Job at the first failure.
