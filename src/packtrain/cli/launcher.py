"""Starts one process per rank when `packtrain train` is run without a launcher."""

import logging
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from packtrain.cli.arguments import parse_positive_int
from packtrain.config.schema.root import Config
from packtrain.errors import UserError
from packtrain.utils.environment import set_default_variables, set_log_level, set_variables


@dataclass(frozen=True)
class LaunchArguments:
    """The flags of `accelerate launch`, with the same meanings: `num_processes` is the total over all machines."""

    num_processes: int | None = None
    num_machines: int = 1
    machine_rank: int = 0
    main_process_ip: str | None = None
    main_process_port: int | None = None


def parse_launch_arguments(flags: Mapping[str, str]) -> LaunchArguments:
    integer_flags = {
        key: 0 if (key, text) == ("machine_rank", "0") else parse_positive_int(key, text)
        for key, text in flags.items()
        if key != "main_process_ip"
    }
    return LaunchArguments(**integer_flags, main_process_ip=flags.get("main_process_ip"))


def is_launched() -> bool:
    """Return whether a launcher started this process.

    A single-process `accelerate launch` sets no rank but must stay a single process, so another variable detects it.
    """
    return "LOCAL_RANK" in os.environ or "ACCELERATE_MIXED_PRECISION" in os.environ


def count_visible_gpus() -> int:
    from packtrain.runtime.device import detect_topology

    topology = detect_topology()
    return topology.device_count if topology.device_type == "cuda" else 0


def build_torchrun_arguments(arguments: LaunchArguments, config: Config, gpu_count: int) -> list[str] | None:
    """Return the torchrun flags for `arguments`, or None if only one process is needed.

    By default, there is one process for each of the `gpu_count` GPUs, or one per machine with `config.device_map`.
    """
    from packtrain.runtime.rendezvous import find_free_port

    machine_count = arguments.num_machines
    default_processes_per_machine = 1 if config.device_map else max(gpu_count, 1)
    process_count = arguments.num_processes or default_processes_per_machine * machine_count
    if process_count % machine_count:
        raise UserError(f"--num_processes {process_count} should be a multiple of --num_machines {machine_count}.")
    if arguments.machine_rank >= machine_count:
        raise UserError(f"--machine_rank {arguments.machine_rank} should be less than --num_machines {machine_count}.")
    if machine_count > 1 and not arguments.main_process_ip:
        raise UserError(f"--num_machines {machine_count} requires --main_process_ip, the address of machine 0.")
    if process_count == 1:
        return None
    return [
        f"--nnodes={machine_count}",
        f"--node_rank={arguments.machine_rank}",
        f"--nproc_per_node={process_count // machine_count}",
        f"--master_addr={arguments.main_process_ip or '127.0.0.1'}",
        f"--master_port={arguments.main_process_port or (29500 if machine_count > 1 else find_free_port())}",
    ]


def launch_ranks(torchrun_arguments: Sequence[str], train_arguments: Sequence[str]) -> int:
    """Run the ranks under torchrun's agent. Return the exit status of the first rank that fails, or 0."""
    from accelerate.utils import check_cuda_p2p_ib_support
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    # A failed rank prints its own error, so the agent's much longer failure report is suppressed.
    set_log_level(logging.getLogger("torch.distributed"), logging.CRITICAL)
    set_default_variables(OMP_NUM_THREADS="1")
    # By default, the agent kills the ranks 30 s after a signal, which could interrupt saving a large checkpoint.
    set_default_variables(TORCH_ELASTIC_SHUTDOWN_TIMEOUT="900")
    if not check_cuda_p2p_ib_support():
        # On RTX 40 series GPUs with an old driver, accelerate requires these variables, which its own launcher sets.
        set_variables(NCCL_P2P_DISABLE="1", NCCL_IB_DISABLE="1")
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        torchrun_arguments = [*torchrun_arguments, "--signals-to-handle=SIGTERM,SIGINT,SIGQUIT"]
    try:
        run.run(run.parse_args([*torchrun_arguments, "-m", "packtrain.cli.train", *train_arguments]))
    except SignalException as interrupt:
        return 128 + interrupt.sigval
    except ChildFailedError as error:
        rank, first_failure = error.get_first_failure()
        if first_failure.exitcode < 0:
            print(f"error: rank {rank} was killed by {first_failure.signal_name()}.", file=sys.stderr)
        return max(first_failure.exitcode, 1)
    return 0
