"""A child process that pauses at barriers until its parent releases it."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path


def wait_at_barrier(name: str) -> None:
    """In the child: create the file `name`, then block until the parent's release. Exit if the parent is gone."""
    Path(name).touch()
    if not os.read(sys.stdin.fileno(), 1):
        os._exit(1)


class ChildProcess:
    """Runs `command` in `directory`, with its output in `directory`/log.txt."""

    def __init__(self, command: Sequence[str | Path], directory: Path, environment: Mapping[str, str]) -> None:
        self.directory = directory
        self.error: str | None = None
        self._is_stopped = False
        with (directory / "log.txt").open("w") as log:
            self._process = subprocess.Popen(
                command,
                cwd=directory,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
                process_group=0,
            )

    def release_barriers(self, barrier_count: int = 1) -> None:
        """Let the child pass its next `barrier_count` barriers."""
        with suppress(BrokenPipeError):
            self._process.stdin.write(b"." * barrier_count)

    def wait_until(self, condition: Callable[[], bool], deadline: float) -> None:
        """Return once `condition()` holds or the child has exited. Stop it when `time.monotonic()` is `deadline`."""
        while self._process.poll() is None:
            if condition():
                return
            if time.monotonic() > deadline:
                self.error = "timed out"
                # The child's faulthandler writes its stacks to the log.
                self._process.send_signal(signal.SIGUSR1)
                time.sleep(0.3)
                break
            time.sleep(0.05)
        self.kill_process_group()
        if self._process.returncode and not self.error:
            self.error = f"exit status {self._process.returncode}"

    def wait_for_path(self, path: str | Path, deadline: float) -> None:
        """Wait until `path` exists. A relative path, such as a barrier's name, is resolved in `directory`."""
        self.wait_until((self.directory / path).exists, deadline)

    def wait_for_exit(self, deadline: float) -> None:
        self.wait_until(lambda: False, deadline)

    def kill_process_group(self) -> None:
        """Kill the child's process group, which includes its compiler and data loader workers."""
        if not self._is_stopped:
            self._is_stopped = True
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def read_log(self) -> str:
        return (self.directory / "log.txt").read_text(errors="replace")
