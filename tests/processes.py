"""Starts commands in new interpreters, with every rendezvous on loopback."""

import json
import os
import resource
import subprocess
import sys
from functools import partial
from pathlib import Path

from packtrain.runtime.rendezvous import find_free_port

BIN_DIRECTORY = Path(sys.executable).parent
ENVIRONMENT = os.environ | {
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",
    "PYTHONPATH": os.pathsep.join(str(Path(__file__).parents[1] / name) for name in ("", "src")),
}
TRAIN_ARGUMENTS = ["-m", "packtrain.cli.train"]


def build_launcher_command(name, rank_count=1):
    """Return the arguments that precede the module or script in a command of the launcher `name`."""
    if name == "python":
        return [sys.executable]
    if name == "deepspeed":
        return [
            BIN_DIRECTORY / "deepspeed",
            f"--num_accelerators={rank_count}",
            "--master_addr=127.0.0.1",
            f"--master_port={find_free_port()}",
        ]
    if name == "torchrun":
        return [
            BIN_DIRECTORY / "torchrun",
            f"--nproc_per_node={rank_count}",
            "--master_addr=127.0.0.1",
            f"--master_port={find_free_port()}",
        ]
    distributed_flags = [
        "--multi_gpu",
        f"--num_processes={rank_count}",
        "--main_process_ip=127.0.0.1",
        f"--main_process_port={find_free_port()}",
    ]
    return [BIN_DIRECTORY / "accelerate", "launch", *(distributed_flags if rank_count > 1 else [])]


def write_config(path, config):
    path.write_text("".join(f"{key}: {json.dumps(value)}\n" for key, value in config.items()))
    return path


def run_command(*command, expected_status=0, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=900, **{"env": ENVIRONMENT, **options})
    assert result.returncode == expected_status, result.stderr[-9000:]
    return result


def run_packtrain(*arguments, **options):
    return run_command(BIN_DIRECTORY / "packtrain", *arguments, **options)


def make_file_size_limiter(max_bytes):
    """Return a `preexec_fn` that makes writes past `max_bytes` fail, as on a full disk."""
    return partial(resource.setrlimit, resource.RLIMIT_FSIZE, (max_bytes, max_bytes))
