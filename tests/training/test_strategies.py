"""Tests DDP, DeepSpeed and FSDP on real CPU ranks."""

import json
import shutil
import signal
from functools import partial
from pathlib import Path

import psutil
import pytest
from torch.distributed.checkpoint import FileSystemReader

import packtrain
from packtrain.cli.plan import plan as plan_command
from tests import families, forks, interruption, processes, reference, sweep, tiny

pytestmark = pytest.mark.slow

STRATEGIES = {
    "ddp": {},
    "zero1": {"deepspeed": "deepspeed_configs/zero1.json"},
    "zero2": {"deepspeed": "zero2.json"},
    # Small weights would otherwise never be sharded.
    "zero3": {"deepspeed": {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}},
    "fsdp": {"fsdp_config": {"fsdp_version": 2, "fsdp_transformer_layer_cls_to_wrap": "LlamaDecoderLayer"}},
}
LORA = {"adapter": "lora", "lora_target_linear": True}


def build_model(tmp_path, model_type):
    sweep.save_tiny_model(model_type, tmp_path / f"{model_type}-base")
    return {"base_model": str(tmp_path / f"{model_type}-base"), "num_epochs": 1}


def save_initial_weights(config, output_directory):
    """Return a directory with the initial weights of `config`. For a full fine-tune, it is the base model."""
    if "adapter" not in config:
        return config["base_model"]
    return packtrain.train(config, learning_rate=0, max_steps=1, output_dir=output_directory)


def read_dtypes(output_directory):
    """Return the dtype that `config.json` states and the dtype of each saved weight."""
    config_dtypes = [json.loads(path.read_text())["dtype"] for path in output_directory.glob("config.json")]
    return config_dtypes, {
        name: weight.dtype for name, weight in reference.load_saved_weights(output_directory).items()
    }


def assert_strategy(directory, name, shares_prefixes=True):
    record = reference.read_run_record(directory)
    stage = int(name[-1]) if name.startswith("zero") else None
    assert (record["world_size"], record["engine"], record["zero_stage"]) == (2, "deepspeed" if stage else name, stage)
    assert record["fast_paths"]["shared_prefixes"]["used"] == shares_prefixes
    assert record["fast_paths"]["chunked_head"]["used"]


def assert_same_training(initial_directory, single_process_directory, distributed_directory, tolerance=1e-4):
    reference.assert_same_updates(
        *map(reference.load_saved_weights, (initial_directory, single_process_directory, distributed_directory)),
        tolerance,
    )
    for key in ("loss", "eval_loss", "grad_norm", "tokens"):
        actual, expected = (
            [line[key] for line in reference.read_metrics(directory, key)]
            for directory in (distributed_directory, single_process_directory)
        )
        assert actual == pytest.approx(expected, rel=tolerance), key


@pytest.fixture(scope="module")
def single_process_runs():
    """Cache the output directory and initial weights of each reference run, which do not depend on the strategy."""
    return {}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_two_ranks_match_single_process(config, tmp_path, single_process_runs, strategy):
    """With nine examples in steps of four, one rank has no example in the last step."""
    config |= {"val_set_size": 3, "num_epochs": 2, "pack_tokens": 30}
    tied_model_directory = tiny.make_model(tmp_path / "tied-base", tie_word_embeddings=True, num_hidden_layers=3)
    cases = {
        "full": {},
        "tied": {"base_model": tied_model_directory, "gradient_checkpointing": "full", "max_grad_norm": 1},
        "lora": LORA,
        "qlora": LORA | {"adapter": "qlora", "gradient_checkpointing": "full"},
        "bf16": LORA | {"bf16": True},
    }
    pairs = {
        "datasets": [{"path": tiny.write_rows(tmp_path / "pairs.jsonl", tiny.make_shared_prefix_pairs())}],
        "val_set_size": 2,
    }
    for objective in ("dpo", "kto", *(("ipo", "orpo", "simpo") if strategy == "ddp" else ())):
        cases[objective] = (
            pairs | {"rl": objective, "learning_rate": 0.01, "num_epochs": 1} | (LORA if objective == "kto" else {})
        )
    if strategy == "zero3":
        del cases["qlora"]
    if strategy == "fsdp":
        cases["qlora-bf16"] = cases["qlora"] | {"bf16": True}
        # Loading casts an fp32 buffer of gemma4_text to bf16, and keeps some tensors of the other two in fp32.
        for model_type in ("gemma4_text", "glm4_moe", "ernie4_5_moe"):
            cases[model_type] = build_model(tmp_path, model_type) | {"bf16": True}
    if strategy == "ddp":
        # This model's attention indexer receives no gradient.
        cases["unused"] = build_model(tmp_path, "glm_moe_dsa")
        cases["tied"]["ddp_find_unused_parameters"] = True
    # `tests.rank_worker` corrupts the gradients of these runs.
    failures = {"non-finite": {}}
    if strategy == "zero2":
        no_overflow_check_config = {"zero_optimization": {"stage": 2}, "bf16": {"check_grad_overflow": False}}
        failures["non-finite-bf16"] = {"bf16": True, "deepspeed": no_overflow_check_config}
        failures["non-finite-stage-0"] = {"deepspeed": {"zero_optimization": {"stage": 0}}}
    # The other FSDP tests name Llama's layer class.
    settings = ({"fsdp": True} if strategy == "fsdp" else STRATEGIES[strategy]) | {"batch_size": 2}
    config_paths = [
        processes.write_config(tmp_path / f"{name}.yml", config | settings | overrides | {"output_dir": name})
        for name, overrides in (cases | failures).items()
    ]
    forks.launch_ranks(2, *config_paths, cwd=tmp_path).wait_for_exit()
    # A separate cache makes the single process compute its own reference log-probabilities.
    config["dataset_prepared_path"] += "-one"
    for name, overrides in cases.items():
        if name not in single_process_runs:
            single_process_runs[name] = (
                packtrain.train(config | overrides, batch_size=4, output_dir=tmp_path / f"{name}-one"),
                None if overrides.get("bf16") else save_initial_weights(config | overrides, tmp_path / f"{name}-first"),
            )
        single_process_directory, initial_directory = single_process_runs[name]
        assert_strategy(tmp_path / name, strategy, shares_prefixes=name != "unused")
        if overrides.get("bf16"):
            actual, expected = (
                reference.read_metrics(directory, "eval_loss")[-1]["eval_loss"]
                for directory in (tmp_path / name, single_process_directory)
            )
            assert actual == pytest.approx(expected, rel=1e-2)
        else:
            assert_same_training(initial_directory, single_process_directory, tmp_path / name)
        reference.load_reference_model(*([config["base_model"]] if "adapter" in overrides else []), tmp_path / name)
        assert read_dtypes(tmp_path / name) == read_dtypes(single_process_directory)
        if name == "bf16":
            weights = reference.load_saved_weights(tmp_path / name).values()
            assert all((weight != weight.bfloat16()).any() for weight in weights)


@pytest.mark.parametrize("strategy", [name for name in STRATEGIES if name != "zero1" or interruption.IS_EXHAUSTIVE])
def test_resume_after_sigterm_or_rank_kill_matches_uninterrupted_run(config, tmp_path, strategy):
    """The full fine-tune is stopped by SIGTERM, and one rank of the LoRA run is killed."""
    config |= interruption.TRAINING_CONFIG | STRATEGIES[strategy] | {"batch_size": 2, "num_epochs": 6, "save_steps": 4}
    config_paths = {
        name: processes.write_config(
            tmp_path / f"{name}.yml", config | interruption.ADAPTER_CONFIGS[name.split("-")[0]] | {"output_dir": name}
        )
        for name in ("full", "lora", "full-uninterrupted", "lora-uninterrupted")
    }
    for name in ("full", "lora"):
        if (strategy, name) == ("ddp", "full"):
            # torchrun uses a different code path to forward a signal to ranks that it did not fork.
            process = forks.start_torchrun(2, *processes.TRAIN_ARGUMENTS, config_paths["full"], cwd=tmp_path)
        else:
            process = forks.launch_ranks(2, *config_paths.values(), cwd=tmp_path)
        interruption.wait_until(lambda: interruption.read_last_step(tmp_path / name) >= 6, process)  # noqa: B023
        if name == "full":
            process.terminate()
        else:
            psutil.Process(process.pid).children()[-1].send_signal(signal.SIGKILL)
        stderr = process.communicate(timeout=25)[1]
        assert ("Stopped after step" if name == "full" else "Resuming from full/") in stderr, stderr[-3000:]
        assert interruption.read_last_step(tmp_path / name) < 18
    assert "Resuming from lora/" in forks.launch_ranks(2, *config_paths.values(), cwd=tmp_path).wait_for_exit()
    for name in ("full", "lora"):
        assert_strategy(tmp_path / name, strategy)
        reference.assert_same_run(tmp_path / name, tmp_path / f"{name}-uninterrupted")


@pytest.mark.parametrize("strategy", ["zero3", "fsdp"])
def test_sharding_supports_frozen_layers_new_tokens_and_vision_encoder(config, tmp_path, strategy):
    config |= {"num_epochs": 2, "max_steps": 3, "save_steps": 2}
    # Mistral comes first: a class that is first imported while ZeRO-3 builds a model is broken for later runs.
    deep_model_directory = tiny.make_model(tmp_path / "deep-base", "mistral", num_hidden_layers=4)
    cases = {
        "unfrozen": {"base_model": deep_model_directory, "unfrozen_parameters": ["model.layers.3."]},
        "tokens": LORA
        | {
            "tokens": [f"<{index}>" for index in range(9)],
            "loraplus_lr_ratio": 2,
            "lora_modules_to_save": ["embed_tokens", "lm_head"],
        },
        "tower": {"base_model": families.make_family_model(tmp_path / "tower-base", "Mistral 3, multimodal")},
    }
    sharding_settings = {"batch_size": 2, **({"fsdp": True} if strategy == "fsdp" else STRATEGIES[strategy])}
    runs = {name: overrides | {"output_dir": name} for name, overrides in cases.items()}
    runs["adam"] = cases["tower"] | {"optimizer": "adamw_torch", "learning_rate": 1e-3, "output_dir": "adam"}
    runs["resumed"] = runs["adam"] | {"output_dir": "resumed", "resume_from_checkpoint": "adam/checkpoint-2"}
    if strategy == "fsdp":
        # This model's routers have an fp32 parameter that receives no gradient, and so has no optimizer state.
        runs["unused"] = runs["adam"] | build_model(tmp_path, "ernie4_5_moe") | {"bf16": True, "output_dir": "unused"}
        runs["again"] = runs["unused"] | {"output_dir": "again", "resume_from_checkpoint": "unused/checkpoint-2"}
    config_paths = [
        processes.write_config(tmp_path / f"{name}.yml", config | overrides | sharding_settings)
        for name, overrides in runs.items()
    ]
    forks.launch_ranks(2, *config_paths, cwd=tmp_path).wait_for_exit()
    reference.assert_identical_weights(tmp_path / "adam", tmp_path / "resumed")
    if strategy == "fsdp":
        reference.assert_identical_weights(tmp_path / "unused", tmp_path / "again")
    for name, overrides in cases.items():
        initial_directory = save_initial_weights(config | overrides, tmp_path / f"{name}-first")
        single_process_directory = packtrain.train(
            config | overrides, batch_size=4, output_dir=tmp_path / f"{name}-one"
        )
        if name == "tower":
            reference.assert_same_updates(
                *(
                    reference.copy_trainable_weights(reference.load_reference_model(directory))
                    for directory in (initial_directory, single_process_directory, tmp_path / name)
                )
            )
            assert not [key for key in reference.load_saved_weights(tmp_path / name) if ".model.model." in key]
        else:
            assert_same_training(initial_directory, single_process_directory, tmp_path / name)


@pytest.fixture
def resume_helpers(config, tmp_path):
    """Return helpers to rewind a run, so that it can resume on other ranks, and to compare it with one process."""
    config |= {"optimizer": "adamw_torch", "adam_epsilon": 1e-3, "learning_rate": 0.01, "lr_scheduler": "cosine"}
    config |= {"num_epochs": 3, "save_steps": 3, "val_set_size": 2}

    def rewind_to_step(step):
        """Restore the state of a run that was killed right after the checkpoint of `step`."""
        for path in Path(config["output_dir"]).glob("checkpoint-*"):
            if int(path.name[11:]) > step:
                shutil.rmtree(path)
        Path(config["output_dir"], "packtrain_result.json").unlink()

    def assert_matches_single_process():
        single_process_directory = packtrain.train(config, batch_size=4, output_dir=tmp_path / "one")
        assert_same_training(config["base_model"], single_process_directory, config["output_dir"])

    return rewind_to_step, assert_matches_single_process


def test_ddp_resumes_across_world_sizes(config, tmp_path, resume_helpers, capsys):
    rewind_to_step, assert_matches_single_process = resume_helpers
    config_path = processes.write_config(tmp_path / "config.yml", config | {"batch_size": 2})
    result = processes.run_command(
        *processes.build_launcher_command("accelerate", 2), *processes.TRAIN_ARGUMENTS, config_path
    )
    assert result.stderr.count("packing efficiency") == 1
    plan_command(str(config_path), json=True, num_processes=2)
    estimate = json.loads(capsys.readouterr().out)
    assert (
        sum(line["computed_tokens"] for line in reference.read_metrics(config["output_dir"]))
        == estimate["computed_tokens"]
    )
    rewind_to_step(3)
    assert reference.read_run_record(packtrain.train(config, batch_size=4))["engine"] == "single"
    rewind_to_step(6)
    assert "checkpoint-6" in processes.run_packtrain("train", config_path, "--num_processes", "2").stderr
    assert_strategy(config["output_dir"], "ddp")
    assert_matches_single_process()


def test_fsdp_resumes_with_different_world_size(config, tmp_path, resume_helpers):
    rewind_to_step, assert_matches_single_process = resume_helpers
    config_path = processes.write_config(tmp_path / "config.yml", config | STRATEGIES["fsdp"] | {"batch_size": 2})
    # The ranks are not forked, so that they go through the interpreter's shutdown.
    forks.start_torchrun(2, "-m", "tests.rank_worker", config_path).wait_for_exit()
    rewind_to_step(3)
    processes.write_config(config_path, config | STRATEGIES["fsdp"] | {"batch_size": 1})
    assert "checkpoint-3" in forks.launch_ranks(4, config_path).wait_for_exit()
    assert_matches_single_process()


def test_deepspeed_launcher_trains_and_rejects_world_size_change(config, tmp_path):
    deepspeed_config = {
        "zero_optimization": {"stage": 2},
        "train_batch_size": 4,
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}},
    }
    config_path = processes.write_config(
        tmp_path / "config.yml", config | {"deepspeed": deepspeed_config, "batch_size": 2, "learning_rate": 0.01}
    )
    environment = processes.ENVIRONMENT | {"DS_ACCELERATOR": "cpu"}
    del environment["CUDA_VISIBLE_DEVICES"]
    processes.run_command(
        *processes.build_launcher_command("deepspeed", 2),
        "--module",
        "packtrain.cli.train",
        config_path,
        env=environment,
    )
    assert_strategy(config["output_dir"], "zero2")
    # A cluster's WORLD_SIZE must not make this one process wait for others.
    join_cluster = partial(forks.update_environment, {"WORLD_SIZE": "2"})
    stderr = forks.ForkedProcess(
        forks.TRAIN_MODULE, config_path, "--batch_size", "4", preexec_fn=join_cluster
    ).wait_for_exit(2)
    assert "engine (was ZeRO-2 on 2 ranks, now ZeRO-2 on 1 ranks)" in stderr


def run_on_two_nodes(tmp_path, start_node):
    """Run two nodes, each in its own working directory, and return their stderr."""
    port = processes.find_free_port()
    nodes = []
    for node in (0, 1):
        (tmp_path / f"node{node}").mkdir(exist_ok=True)
        nodes.append(start_node(node, port, tmp_path / f"node{node}"))
    stderr_outputs = [node.communicate(timeout=120)[1] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], [stderr[-2000:] for stderr in stderr_outputs]
    return stderr_outputs


def test_two_nodes_train_without_shared_filesystem(config, tmp_path, resume_helpers):
    rewind_to_step, assert_matches_single_process = resume_helpers
    overrides = {"batch_size": 2, "output_dir": "out", "dataset_prepared_path": "cache"}
    config_path = processes.write_config(tmp_path / "config.yml", config | overrides)
    config["output_dir"] = str(tmp_path / "node0/out")

    def start_node(node, port, directory):
        flags = [
            "--num_machines=2",
            f"--machine_rank={node}",
            "--main_process_ip=127.0.0.1",
            f"--main_process_port={port}",
        ]
        return forks.ForkedProcess(forks.TRAIN_MODULE, config_path, *flags, cwd=directory)

    def start_forked(node, port, directory):
        return forks.launch_ranks(1, config_path, cwd=directory, port=port, flags=["--nnodes=2", f"--node_rank={node}"])

    run_on_two_nodes(tmp_path, start_forked)
    rewind_to_step(3)
    assert "Resuming from" in run_on_two_nodes(tmp_path, start_node)[0]
    assert [len(list(tmp_path.glob(f"node{node}/cache/*/tokens.bin"))) for node in (0, 1)] == [1, 1]
    assert_strategy(config["output_dir"], "ddp")
    assert_matches_single_process()


def test_hybrid_sharding_on_two_nodes(config, tmp_path, resume_helpers):
    config_path = processes.write_config(
        tmp_path / "config.yml", config | {"fsdp": ["hybrid_shard", "auto_wrap"], "batch_size": 1}
    )

    def start_node(node, port, directory):
        return forks.launch_ranks(2, config_path, cwd=directory, port=port, flags=["--nnodes=2", f"--node_rank={node}"])

    run_on_two_nodes(tmp_path, start_node)
    resume_helpers[1]()
    shards = FileSystemReader(Path(config["output_dir"], "checkpoint-9/pytorch_model_fsdp_0")).read_metadata()
    assert {len(metadata.chunks) for metadata in shards.state_dict_metadata.values()} == {2}


def test_strategy_mismatch_reports_single_error(config, tmp_path):
    """Without the patch in `tests.rank_worker`, accelerate silently replaces FSDP with DDP on a CPU."""
    config_path = processes.write_config(tmp_path / "config.yml", config | STRATEGIES["fsdp"])
    stderr = forks.ForkedProcess(forks.TRAIN_MODULE, config_path, "--num_processes=2").wait_for_exit(2)
    assert stderr.count("error: the config asks for fsdp") == 1
    assert "Traceback" not in stderr
