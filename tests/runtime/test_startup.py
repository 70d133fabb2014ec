"""Tests the lazy imports of a command, in a new process because they are process-wide."""

import json
import sys

import pytest

from tests import processes

SCRIPT = """
import json, sys
from packtrain.config.schema.root import Config
from packtrain.runtime import device, startup

startup.begin_command()
startup.defer_unused_imports(Config.model_validate(json.loads(sys.argv[1])))
device.disable_bitsandbytes_downloads()
import bitsandbytes, deepspeed, transformers.trainer

names = ("datasets", "torchao", "deepspeed.autotuning.autotuner", "bitsandbytes.backends.default.ops")
imported_names = [name for name in names if name in sys.modules]
assert transformers.trainer.datasets.Dataset
print(json.dumps(imported_names))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports need Python 3.15")
@pytest.mark.parametrize(("adapter", "expected"), [("lora", []), ("qlora", ["bitsandbytes.backends.default.ops"])])
def test_unused_packages_are_imported_on_first_use(config, adapter, expected):
    config |= {"adapter": adapter, "load_in_4bit": adapter == "qlora"}
    output = processes.run_command(sys.executable, "-c", SCRIPT, json.dumps(config)).stdout
    assert json.loads(output.splitlines()[-1]) == expected
