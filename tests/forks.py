"""Starts real processes from a fork server that has imported the libraries, which takes longer than a tiny run.

`tests.processes` starts new interpreters instead, for tests of start-up, exit and import-time settings.
"""

import contextlib
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
from pathlib import Path

import psutil

from tests import processes

TRAIN_MODULE = "packtrain.cli.train"
RANK_WORKER = Path(__file__).with_name("rank_worker.py")
_FORKSERVER = multiprocessing.get_context("forkserver")
_FORKSERVER.set_forkserver_preload(["tests.forkserver_preload"])


class ForkedProcess:
    """Runs `python -m module *argv`, and has the part of the `Popen` interface that the tests use."""

    def __init__(self, module, *argv, cwd=None, preexec_fn=None):
        self._stderr_file = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        arguments = [module, *map(str, argv)], cwd or Path.cwd(), self._stderr_file.name, preexec_fn
        self._process = _FORKSERVER.Process(target=_run_module, args=arguments)
        # The server imports `tests` from the directory that it starts in.
        with contextlib.chdir(Path(__file__).parents[1]):
            self._process.start()
        self.pid = self._process.pid
        self.terminate = self._process.terminate
        self.kill = self._process.kill

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def communicate(self, timeout=900):
        self._process.join(timeout)
        with self._stderr_file:
            stderr = self._stderr_file.read()
        assert self.returncode is not None, stderr[-9000:]
        return None, stderr

    def wait_for_exit(self, expected_status=0):
        """Assert that the process exits with `expected_status`, and return its stderr."""
        stderr = self.communicate()[1]
        assert self.returncode == expected_status, stderr[-9000:]
        return stderr


def kill_child_processes():
    """Kill the processes that a failed test left, which this process would otherwise wait for at exit."""
    for process in multiprocessing.active_children():
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        process.kill()
        process.join()


def update_environment(variables):
    """Call `os.environ.update`, which cannot be pickled for use as a `preexec_fn`."""
    os.environ.update(variables)


def _run_module(argv, cwd, stderr_path, preexec_fn):
    os.setsid()
    # The background jobs of a shell, and their children, inherit an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.chdir(cwd)
    os.dup2(os.open(stderr_path, os.O_WRONLY | os.O_APPEND), 2)
    if preexec_fn:
        preexec_fn()
    sys.argv[:] = argv
    runpy.run_module(argv[0], run_name="__main__")


def launch_ranks(rank_count, *config_paths, cwd=None, port=None, flags=(), script=RANK_WORKER):
    """Start torchrun with forked ranks that run `script`. The default script trains each of `config_paths` in turn."""
    flags = [*flags, "--start-method=fork", "--run-path"]
    return start_torchrun(rank_count, *flags, script, *config_paths, cwd=cwd, port=port)


def start_torchrun(rank_count, *arguments, cwd=None, port=None):
    """Start torchrun on loopback. By default, each of its ranks is a new interpreter."""
    flags = [f"--nproc_per_node={rank_count}", "--master_addr=127.0.0.1"]
    flags.append(f"--master_port={port or processes.find_free_port()}")
    return ForkedProcess("torch.distributed.run", *flags, *arguments, cwd=cwd)
