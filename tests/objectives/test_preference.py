"""Compares each preference objective with its paper's formula, run on stock transformers one sequence at a time."""

import shutil
import signal
from pathlib import Path

import pytest
import torch
from torch.nn.functional import logsigmoid

import packtrain
from tests import families, forks, interruption, processes, reference, tiny

PAIRS = tiny.make_shared_prefix_pairs()
# Most completions are desirable and share a suffix, so they become likelier after other prompts too and KL exceeds 0.
KTO_ROWS = [
    {"prompt_ids": pair["prompt_ids"], "completion_ids": pair[side][:24] + [7] * 9, "label": side == "chosen_ids"}
    for pair, side in zip(PAIRS, ["chosen_ids", "rejected_ids", "chosen_ids"] * 3, strict=True)
]
LORA = {"adapter": "lora", "lora_target_linear": True}
OBJECTIVES = {
    "dpo": {"rl": "dpo", "rl_beta": 0.3},
    "dpo, smoothed, with an SFT term": {"rl": "dpo", "dpo_label_smoothing": 0.2, "rpo_alpha": 0.5},
    "ipo": {"rl": "ipo", "rl_beta": 0.4},
    "orpo": {"rl": "orpo", "orpo_alpha": 0.7},
    "simpo": {"rl": "simpo", "rl_beta": 2, "simpo_gamma": 0.8},
    "kto": {"rl": "kto", "kto_desirable_weight": 1.5, "kto_undesirable_weight": 0.6},
}


@pytest.fixture
def config(config, tmp_path):
    """Return a config in which every step contains all examples."""
    return config | {"batch_size": len(PAIRS), "num_epochs": 3, "learning_rate": 0.02, "pack_tokens": 40}


def add_preference_dataset(config, overrides, directory):
    rows = KTO_ROWS if overrides["rl"] == "kto" else PAIRS
    return config | overrides | {"datasets": [{"path": tiny.write_rows(directory / "preferences.jsonl", rows)}]}


def compute_logprob(model, prompt, completion):
    logits = model(input_ids=torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    return logits.double().log_softmax(-1)[range(len(completion)), completion].sum()


def compute_pair_loss(overrides, model, reference_model, pair):
    """Return the loss, the chosen reward and the rejected reward of `pair`."""
    prompt, chosen, rejected = pair.values()
    beta = overrides.get("rl_beta", overrides.get("orpo_alpha", 0.1))
    chosen_logprob = compute_logprob(model, prompt, chosen)
    rejected_logprob = compute_logprob(model, prompt, rejected)
    chosen_logratio = chosen_logprob - compute_logprob(reference_model, prompt, chosen).detach()
    rejected_logratio = rejected_logprob - compute_logprob(reference_model, prompt, rejected).detach()
    chosen_logprob = chosen_logprob / len(chosen)
    rejected_logprob = rejected_logprob / len(rejected)
    if overrides["rl"] == "dpo":
        label_smoothing = overrides.get("dpo_label_smoothing", 0)
        margin = beta * (chosen_logratio - rejected_logratio)
        loss = (
            -(1 - label_smoothing) * logsigmoid(margin)
            - label_smoothing * logsigmoid(-margin)
            - overrides.get("rpo_alpha", 0) * chosen_logprob
        )
    elif overrides["rl"] == "ipo":
        loss = (chosen_logratio / len(chosen) - rejected_logratio / len(rejected) - 1 / (2 * beta)) ** 2
    elif overrides["rl"] == "simpo":
        loss = -logsigmoid(beta * chosen_logprob - beta * rejected_logprob - overrides["simpo_gamma"])
    else:
        odds = [value.exp() / (1 - value.exp()) for value in (chosen_logprob, rejected_logprob)]
        loss = -chosen_logprob - beta * logsigmoid((odds[0] / odds[1]).log())
    return loss, *(
        (beta * chosen_logratio, beta * rejected_logratio)
        if overrides["rl"] in ("dpo", "ipo")
        else (beta * chosen_logprob, beta * rejected_logprob)
    )


def list_kl_completions(config):
    """Return the completion of each row's KL partner, truncated to fit `sequence_len`."""
    partners = packtrain.preprocess(config).train.kto_pairing.example_indices.tolist()
    assert sorted(partners) == list(range(len(KTO_ROWS))) and all(
        index != partner for index, partner in enumerate(partners)
    )
    token_budgets = [config["sequence_len"] - len(row["prompt_ids"]) for row in KTO_ROWS]
    return [KTO_ROWS[partner]["completion_ids"][: token_budgets[index]] for index, partner in enumerate(partners)]


def compute_reference_loss(config, model, reference_model):
    """Return the mean loss and the expected logged metrics."""
    if config["rl"] != "kto":
        losses, chosen, rejected = map(
            torch.stack, zip(*(compute_pair_loss(config, model, reference_model, pair) for pair in PAIRS), strict=True)
        )
        return losses.mean(), {"rewards/chosen": chosen.mean(), "rewards/margins": (chosen - rejected).mean()}

    def compute_logratio(prompt, completion):
        return (
            compute_logprob(model, prompt, completion) - compute_logprob(reference_model, prompt, completion).detach()
        )

    kl_logratios = [
        compute_logratio(row["prompt_ids"], kl_completion)
        for row, kl_completion in zip(KTO_ROWS, list_kl_completions(config), strict=True)
    ]
    kl = torch.stack(kl_logratios).mean().detach().clamp(min=0)
    losses = []
    rejected = []
    for row in KTO_ROWS:
        logratio = compute_logratio(row["prompt_ids"], row["completion_ids"])
        if row["label"]:
            losses.append(config["kto_desirable_weight"] * (1 - torch.sigmoid(0.1 * (logratio - kl))))
        else:
            losses.append(config["kto_undesirable_weight"] * (1 - torch.sigmoid(0.1 * (kl - logratio))))
            rejected.append(0.1 * logratio)
    return torch.stack(losses).mean(), {"kl": kl, "rewards/rejected": torch.stack(rejected).mean()}


def assert_matches_reference(config, initial_adapter=None):
    base_directory = config["base_model"]
    model = reference.load_reference_model(base_directory, initial_adapter).eval()
    reference_model = reference.load_reference_model(base_directory, initial_adapter).eval()
    optimizer = torch.optim.SGD(
        [weight for weight in model.parameters() if weight.requires_grad], config["learning_rate"]
    )
    test_datasets = [config["datasets"][0] | {"split": "train"}]
    output_directory = packtrain.train(config, test_datasets=test_datasets, dataset_exact_deduplication=False)
    for line in [*reference.read_metrics(output_directory), reference.read_metrics(output_directory, "eval_loss")[-1]]:
        loss, metrics = compute_reference_loss(config, model, reference_model)
        prefix = "" if "loss" in line else "eval_"
        assert line[f"{prefix}loss"] == pytest.approx(loss.item(), rel=1e-4)
        for name, value in metrics.items():
            assert line[prefix + name] == pytest.approx(value.item(), rel=1e-3, abs=1e-5), name
        if not prefix:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    trained_model = (
        reference.load_reference_model(base_directory, output_directory)
        if initial_adapter
        else reference.load_reference_model(output_directory)
    )
    reference.assert_same_updates(*map(reference.copy_trainable_weights, (reference_model, model, trained_model)))
    return output_directory


@pytest.mark.parametrize("name", OBJECTIVES)
def test_losses_and_gradients_match_published_formulas(config, tmp_path, name):
    output_directory = assert_matches_reference(add_preference_dataset(config, OBJECTIVES[name], tmp_path))
    last_metrics = reference.read_metrics(output_directory)[-1]
    assert last_metrics["examples"] == len(PAIRS)
    if OBJECTIVES[name]["rl"] in ("dpo", "ipo", "kto"):
        # The model still equals the reference, so every example is a tie.
        assert reference.read_metrics(output_directory, "eval_loss")[0]["eval_rewards/accuracies"] == 0.5
    if name == "kto":
        assert last_metrics["kl"] > 0.01
    else:
        prompts = sum(len(pair["prompt_ids"]) for pair in PAIRS)
        assert last_metrics["computed_tokens"] < last_metrics["tokens"] - prompts
    if name == "dpo":
        assert last_metrics["rewards/accuracies"] == 1


@pytest.mark.parametrize(
    "overrides", [{"share_prefixes": False}, {"gradient_checkpointing": "full"}, "Mamba", "GPT-2"], ids=str
)
def test_dpo_matches_reference_on_fallback_paths(config, tmp_path, overrides):
    """GPT-2 has built-in dropout, which the reference disables."""
    if overrides == "GPT-2":
        overrides = {"base_model": tiny.make_model(tmp_path / "base", "gpt2", num_key_value_heads=..., head_dim=...)}
    elif isinstance(overrides, str):
        overrides = {"base_model": families.make_family_model(tmp_path / "base", overrides)}
    assert_matches_reference(add_preference_dataset(config, OBJECTIVES["dpo"] | overrides, tmp_path))


def test_reference_model_includes_initial_adapter(config, tmp_path):
    initial_adapter = packtrain.train(config | LORA, learning_rate=0.5, output_dir=tmp_path / "sft")
    config = add_preference_dataset(config, OBJECTIVES["dpo"], tmp_path)
    # This caches the base model's reference log-probabilities, which the next run must not use.
    packtrain.train(config | LORA, max_steps=1, output_dir=tmp_path / "bare")
    assert_matches_reference(config | {"adapter": "lora", "lora_model_dir": str(initial_adapter)}, initial_adapter)


@pytest.mark.parametrize("name", ["dpo", "kto"])
def test_loss_matches_trl(config, tmp_path, name):
    import trl
    from datasets import Dataset

    config = add_preference_dataset(config, OBJECTIVES[name], tmp_path)
    output_directory = packtrain.train(config, save_steps=2)
    common_arguments = {"output_dir": str(tmp_path), "use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    if name == "dpo":
        trainer_class = trl.DPOTrainer
        settings = trl.DPOConfig(beta=0.3, **common_arguments)
        rows = PAIRS
        texts = {"prompt": "a", "chosen": "b", "rejected": "c"}
    else:
        trainer_class = trl.KTOTrainer
        settings = trl.KTOConfig(desirable_weight=1.5, undesirable_weight=0.6, **common_arguments)
        rows = [
            row | {"KL_completion_ids": kl_completion}
            for row, kl_completion in zip(KTO_ROWS, list_kl_completions(config), strict=True)
        ]
        texts = {"prompt": "a", "completion": "b", "label": True}
    trainer = trainer_class(
        model=reference.load_reference_model(output_directory / "checkpoint-2"),
        ref_model=reference.load_reference_model(config["base_model"]),
        args=settings,
        train_dataset=Dataset.from_list([texts] * 2),
        processing_class=tiny.make_tokenizer(),
    )
    trl_loss = trainer.compute_loss(trainer.model, trainer.data_collator(rows))
    assert reference.read_metrics(output_directory)[2]["loss"] == pytest.approx(trl_loss.item(), rel=1e-4)


def test_reference_logprobs_are_cached_per_model_and_dataset(config, tmp_path, capsys):
    config = add_preference_dataset(config, OBJECTIVES["dpo"], tmp_path) | {"max_steps": 1}
    other_model_directory = tiny.make_model(tmp_path / "other", initializer_range=0.1)
    runs = [{}, {"learning_rate": 1, "rl": "ipo", **LORA}, {"base_model": other_model_directory}, {"bf16": True}]
    was_scored = []
    for run_index, overrides in enumerate(runs):
        packtrain.train(config | overrides, output_dir=tmp_path / str(run_index))
        was_scored.append("log-probabilities for 9 examples" in capsys.readouterr().err)
    assert was_scored == [True, False, True, True]


def test_short_run_scores_only_scheduled_examples_and_rejects_extension(config, tmp_path, capsys):
    config = add_preference_dataset(config, OBJECTIVES["dpo"], tmp_path) | {"batch_size": 2}
    output_directory = packtrain.train(config, max_steps=2)
    assert "log-probabilities for 4 examples" in capsys.readouterr().err
    with pytest.raises(packtrain.UserError, match=r"\d examples have no stored reference log-probabilities"):
        packtrain.train(config, max_steps=3, resume_from_checkpoint=output_directory / "checkpoint-2")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dpo", "ipo", "orpo", "simpo", "kto"])
def test_resume_after_kill_and_cache_loss_is_bit_exact(config, tmp_path, capsys, name):
    config = (
        add_preference_dataset(config, OBJECTIVES[name], tmp_path)
        | interruption.TRAINING_CONFIG
        | interruption.ADAPTER_CONFIGS["lora" if name == "kto" else "full"]
    )
    config |= {"learning_rate": 1e-3, "max_steps": 11, "save_steps": 4, "logging_steps": 3, "val_set_size": 2}
    output_directory = Path(config["output_dir"])
    uninterrupted_directory = tmp_path / "uninterrupted"
    process = forks.ForkedProcess(forks.TRAIN_MODULE, processes.write_config(tmp_path / "config.yml", config))
    interruption.wait_until(lambda: interruption.read_last_step(output_directory) >= 6, process)
    process.kill()
    process.wait_for_exit(-signal.SIGKILL)
    for directory in (output_directory, uninterrupted_directory):
        shutil.rmtree(config["dataset_prepared_path"])
        packtrain.train(config, output_dir=directory)
    assert "Resuming from" in capsys.readouterr().err
    reference.assert_same_run(output_directory, uninterrupted_directory)
