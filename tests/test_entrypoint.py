"""Runs the container's entrypoint script as a real process, with sshd on the loopback interface."""

import getpass
import shutil
import subprocess
from pathlib import Path

import pytest

import packtrain
from tests import interruption, processes, reference

ENTRYPOINT = Path(__file__).parents[1] / "docker/entrypoint.sh"
pytestmark = pytest.mark.slow


@pytest.fixture
def start_pod(tmp_path):
    pods = []

    def start_pod(**variables):
        path = f"{tmp_path}/bin:{processes.BIN_DIRECTORY}:{processes.ENVIRONMENT['PATH']}"
        environment = {name: value for name, value in processes.ENVIRONMENT.items() if name != "HF_HOME"}
        environment |= {"PATH": path, "PACKTRAIN_VOLUME": str(tmp_path / "volume"), "PACKTRAIN_LISTEN": "127.0.0.1"}
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        pods.append(subprocess.Popen([ENTRYPOINT], env=environment | variables, **options))
        return pods[-1]

    yield start_pod
    for process in pods:
        process.terminate()
        process.wait(60)


def test_restarted_pod_matches_uninterrupted_run(config, tmp_path, start_pod):
    config |= interruption.TRAINING_CONFIG | {
        "num_epochs": 20,
        "output_dir": "outputs/run",
        "dataset_prepared_path": None,
    }
    config_path = str(processes.write_config(tmp_path / "config.yml", config))
    output_directory = tmp_path / "volume/outputs/run"
    pod = start_pod(PACKTRAIN_CONFIG=config_path)
    interruption.wait_until(lambda: interruption.read_last_step(output_directory) >= 5, pod)
    pod.terminate()
    assert "Stopped after step" in pod.communicate(timeout=60)[0] and pod.returncode == 143
    pod = start_pod(PACKTRAIN_CONFIG=config_path)
    assert "Resuming from" in pod.communicate(timeout=300)[0] and pod.returncode == 0
    reference.assert_same_run(
        output_directory,
        packtrain.train(config_path, output_dir=tmp_path / "uninterrupted", dataset_prepared_path=tmp_path),
    )
    assert all(
        list(tmp_path.glob(f"volume/{pattern}"))
        for pattern in ("last_run_prepared/*", ".cache/packtrain/kernels/*", "packtrain.log")
    )


@pytest.mark.skipif(not Path("/usr/sbin/sshd").exists(), reason="sshd is not installed")
def test_ssh_requires_authorized_key_and_inherits_environment(tmp_path, start_pod):
    for name in ("authorized", "unauthorized"):
        processes.run_command("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / name)
    port = processes.find_free_port()
    secret = 'it\'s $(a) "secret"\nof two lines'
    options = [
        "-F/dev/null",
        f"-oPort={port}",
        "-oBatchMode=yes",
        "-oIdentitiesOnly=yes",
        f"-oUser={getpass.getuser()}",
    ]
    options += [f"-oUserKnownHostsFile={tmp_path}/hosts", "-oStrictHostKeyChecking=accept-new"]

    def run_ssh(key, command):
        return subprocess.run(
            ["ssh", *options, "-i", tmp_path / key, "127.0.0.1", command], capture_output=True, text=True
        )

    # The second start must reuse the first one's host key, or ssh would reject the host.
    for _ in range(2):
        pod = start_pod(
            PUBLIC_KEY=(tmp_path / "authorized.pub").read_text(), PACKTRAIN_SSH_PORT=str(port), MY_TOKEN=secret
        )
        assert any("listening on 127.0.0.1" in line for line in pod.stdout)
        result = run_ssh("authorized", 'printf "%s|" "$MY_TOKEN" "$HF_HOME" "$PWD" "$(command -v packtrain)"')
        volume = tmp_path / "volume"
        assert result.stdout.endswith(
            f"{secret}|{volume}/.cache/huggingface|{volume}|{processes.BIN_DIRECTORY}/packtrain|"
        ), result.stderr
        assert "Permission denied (publickey)" in run_ssh("unauthorized", "true").stderr
        processes.run_command(
            "scp", *options, "-i", tmp_path / "authorized", tmp_path / "authorized.pub", "127.0.0.1:sent"
        )
        pod.terminate()
        pod.communicate(timeout=20)
    assert (volume / "sent").exists()
    assert not [path for path in volume.rglob("*") if path.is_file() and b"secret" in path.read_bytes()]


def test_jupyter_requires_token(tmp_path, start_pod):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/jupyter-lab").write_text(f'#!/bin/sh\necho "$JUPYTER_TOKEN $*" | tee {tmp_path}/started\n')
    (tmp_path / "bin/jupyter-lab").chmod(0o755)
    assert "JupyterLab is not started" in start_pod(JUPYTER_TOKEN="").communicate(timeout=20)[0]
    assert not (tmp_path / "started").exists()
    assert "open-sesame" not in start_pod(JUPYTER_PASSWORD="open-sesame").communicate(timeout=20)[0]
    token, _, arguments = (tmp_path / "started").read_text().partition(" ")
    assert token == "open-sesame" and token not in arguments


NODE_VARIABLES = {"NUM_NODES": "2", "NODE_RANK": "0", "MASTER_ADDR": "127.0.0.1"}
LAUNCH_FLAGS_TEMPLATE = "--num_machines=2 --machine_rank={} --main_process_ip=127.0.0.1 --main_process_port={}"


@pytest.mark.parametrize(
    ("variables", "log_name", "flags"),
    [
        ({}, "packtrain.log", ""),
        (NODE_VARIABLES | {"NUM_NODES": "1"}, "packtrain.log", ""),
        (NODE_VARIABLES, "packtrain.log", LAUNCH_FLAGS_TEMPLATE.format(0, 29500)),
        (
            NODE_VARIABLES | {"NODE_RANK": "1", "MASTER_PORT": "1234"},
            "packtrain-node1.log",
            LAUNCH_FLAGS_TEMPLATE.format(1, 1234),
        ),
        (
            NODE_VARIABLES | {"MASTER_ADDR": "", "PRIMARY_ADDR": "127.0.0.1", "PRIMARY_PORT": "4321"},
            "packtrain.log",
            LAUNCH_FLAGS_TEMPLATE.format(0, 4321),
        ),
    ],
)
def test_cluster_variables_become_launch_flags(tmp_path, start_pod, variables, log_name, flags):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/packtrain").write_text('#!/bin/sh\necho "$*"\n')
    (tmp_path / "bin/packtrain").chmod(0o755)
    start_pod(PACKTRAIN_CONFIG="config.yml", **variables).communicate(timeout=20)
    assert (tmp_path / "volume" / log_name).read_text().split() == ["train", "config.yml", *flags.split()]


def test_missing_node_rank_is_rejected(start_pod):
    pod = start_pod(PACKTRAIN_CONFIG="config.yml", **NODE_VARIABLES | {"NODE_RANK": ""})
    assert "NODE_RANK and MASTER_ADDR must be set" in pod.communicate(timeout=20)[0] and pod.returncode == 2


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="shellcheck is not on the PATH")
def test_shell_scripts_pass_shellcheck():
    root = ENTRYPOINT.parents[1]
    scripts = [
        path
        for directory in ("scripts", ".ci")
        for path in (root / directory).iterdir()
        if path.is_file() and not path.suffix
    ]
    processes.run_command("shellcheck", ENTRYPOINT, *scripts)


def test_image_installs_the_rdma_providers_that_nccl_needs():
    dockerfile = ENTRYPOINT.with_name("Dockerfile").read_text().replace("\\\n", " ")
    commands = [
        line.split() for line in dockerfile.splitlines() if line.startswith("RUN") and "apt-get install" in line
    ]
    assert any("ibverbs-providers" in command for command in commands)
