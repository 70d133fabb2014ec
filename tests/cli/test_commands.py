"""Commands run as real processes: their imports, help, errors, console output and exit behavior."""

import json
import os
import pty
import select
import socket
import subprocess
import sys

import pytest

from tests import processes, reference, tiny
from tests.processes import run_packtrain


@pytest.fixture
def config_path(config, tmp_path):
    return processes.write_config(tmp_path / "config.yml", config)


def get_imported_modules(*arguments):
    result = processes.run_command(
        sys.executable, "-X", "importtime", processes.BIN_DIRECTORY / "packtrain", *arguments
    )
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_check_does_not_import_heavy_modules(config_path):
    modules = get_imported_modules("check", config_path)
    assert "pydantic" in modules
    assert not modules & {"torch", "transformers", "numpy", "huggingface_hub"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--sample_paking", "true"], 'error: --sample_paking: unknown key "sample_paking". Did you mean'),
        (["--lora_r=x"], "error: --lora_r: lora_r is 'x'"),
        (["stray"], 'error: unexpected argument "stray"'),
    ],
)
def test_invalid_argument_exits_2_with_one_line_error(config_path, arguments, message):
    result = run_packtrain("train", config_path, *arguments, expected_status=2)
    assert result.stderr.startswith(message)
    assert result.stderr.count("\n") == 1


def test_help_lists_commands_and_flags():
    assert "preprocess" in run_packtrain("--help").stderr
    help_text = run_packtrain("train", "--help").stderr
    assert "--overwrite" in help_text and "FIRE_METADATA" not in help_text


@pytest.mark.slow
def test_preprocess_exports_rows_and_cache_hit_skips_torch_import(config_path, tmp_path):
    run_packtrain("preprocess", config_path, "--export", tmp_path / "export.jsonl")
    exported = [json.loads(line) for line in (tmp_path / "export.jsonl").read_text().splitlines()]
    rows = tiny.make_shared_prefix_rows()
    assert exported == [row | {"source": f"{tmp_path}/rows.jsonl:{line}"} for line, row in enumerate(rows, 1)]
    assert not get_imported_modules("preprocess", config_path, "--learning_rate", "1") & {
        "torch",
        "transformers",
        "tokenizers",
    }


@pytest.mark.slow
def test_accelerate_launch_prints_one_summary_without_ansi_codes(config_path, tmp_path):
    result = processes.run_command(
        *processes.build_launcher_command("accelerate"),
        *processes.TRAIN_ARGUMENTS,
        config_path,
        "--batch-size",
        "6",
        "--seed=7",
    )
    assert result.stdout == ""
    log_lines = result.stderr[result.stderr.index(f"{tmp_path}/rows.jsonl") :].splitlines()
    assert len(log_lines) <= 14, result.stderr
    assert "\x1b" not in result.stderr
    assert any(line.startswith("step 2/2  loss") and "tokens/s  ETA" in line for line in log_lines)
    resolved_config = reference.read_run_record(tmp_path / "out")["config"]
    assert (resolved_config["seed"], resolved_config["gradient_accumulation_steps"]) == (7, 6)


COMPILE_KERNEL_THEN_TRAIN = """
import atexit
import sys

import packtrain
from packtrain.cli.arguments import run_command


def compile_kernel():
    global tl
    import triton
    import triton.language as tl
    from triton.backends.compiler import GPUTarget

    @triton.jit
    def store_one(pointer):
        tl.store(pointer, 1.0)

    triton.compile(triton.compiler.ASTSource(store_one, {"pointer": "*fp32"}), target=GPUTarget("cuda", 90, 32))


def train(config):
    atexit.register(print, "exit handler ran")
    compile_kernel()
    packtrain.train(config, max_steps=1)
    if caller == "failing_command":
        raise ZeroDivisionError


caller = sys.argv.pop()
if caller == "python_api":
    train(sys.argv[1])
else:
    run_command(train, "train")
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Triton is installed only on Linux")
@pytest.mark.parametrize(("caller", "status"), [("command", 0), ("failing_command", 1), ("python_api", 0)])
def test_exit_runs_handlers_and_prints_no_nanobind_leak_warnings(config_path, tmp_path, caller, status):
    script = tmp_path / "script.py"
    script.write_text(COMPILE_KERNEL_THEN_TRAIN)
    environment = processes.ENVIRONMENT | {"TRITON_CACHE_DIR": str(tmp_path / "triton"), "TRITON_INTERPRET": "0"}
    # stdout must be buffered, so that the exit handler's output is lost unless the command flushes it.
    environment.pop("PYTHONUNBUFFERED", None)
    result = processes.run_command(sys.executable, script, config_path, caller, expected_status=status, env=environment)
    assert "Saved to" in result.stderr
    assert "nanobind" not in result.stderr
    assert result.stdout == "exit handler ran\n"


@pytest.mark.slow
def test_local_training_makes_no_hub_request(config_path):
    with socket.create_server(("127.0.0.1", 0)) as hub:
        environment = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "HF_HUB_ETAG_TIMEOUT": "1"}
        run_packtrain("train", config_path, "--adapter=qlora", "--max_steps=1", env=processes.ENVIRONMENT | environment)
        assert not select.select([hub], [], [], 0)[0]


@pytest.mark.slow
def test_progress_bar_is_shown_on_tty_under_accelerate(config_path):
    master_fd, slave_fd = pty.openpty()
    command = [*processes.build_launcher_command("accelerate"), *processes.TRAIN_ARGUMENTS, config_path]
    with subprocess.Popen(
        command, stdout=slave_fd, stderr=slave_fd, env=processes.ENVIRONMENT | {"TERM": "xterm"}
    ) as process:
        os.close(slave_fd)
        terminal_output = b""
        with pytest.raises(OSError):
            while True:
                terminal_output += os.read(master_fd, 4096)
    os.close(master_fd)
    assert process.returncode == 0
    assert all(part in terminal_output.decode() for part in ("━", "12/12", "tokens/s"))
