"""The entry point of the `packtrain` command, which dispatches to a subcommand."""

from packtrain.cli.arguments import Command, run_command
from packtrain.cli.check import check
from packtrain.cli.doctor import doctor
from packtrain.cli.evaluate import evaluate
from packtrain.cli.examples import examples
from packtrain.cli.export import export
from packtrain.cli.inference import inference
from packtrain.cli.init import init
from packtrain.cli.merge_lora import merge_lora
from packtrain.cli.plan import plan
from packtrain.cli.preprocess import preprocess
from packtrain.cli.report import report
from packtrain.cli.train import train


def main() -> None:
    commands: dict[str, Command] = {
        "init": init,
        "check": check,
        "preprocess": preprocess,
        "plan": plan,
        "train": train,
        "evaluate": evaluate,
        "inference": inference,
        "merge-lora": merge_lora,
        "export": export,
        "report": report,
        "doctor": doctor,
        "examples": examples,
    }
    run_command(commands, "packtrain")
