"""Writes a merged model one shard at a time, and compares its logits with those of the unmerged model."""

import json
import logging
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Annotated

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save
from transformers.trainer_utils import align_special_tokens

from packtrain.errors import RunError, UserError
from packtrain.exporters.lora_merge import LazyMergedModel
from packtrain.model.saving.portable_config import rewrite_model_config
from packtrain.model.saving.portable_tokenizer import save_tokenizer
from packtrain.results.saved_model import SavedModel
from packtrain.runs.final_model import MERGED_DIRECTORY
from packtrain.runs.integrity import MERGE_FILE
from packtrain.runtime.device import DTYPES
from packtrain.storage import atomic_io, ownership
from packtrain.storage.checksums import sync_and_checksum
from packtrain.storage.schema import JsonRecord, json_key

MAX_SHARD_BYTES = 2 * 10**9
_PROBE_MESSAGES = [
    {"role": "user", "content": "Name three things that a baker needs, and say in a sentence what each is for."}
]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MergeResult(JsonRecord):
    """The merged model's directory and dtype, and its error. The field names are part of the Python API.

    The differences are between the logits of the merged and the unmerged model, both computed in fp32 on one prompt.
    """

    folder: Annotated[Path, json_key("folder")]
    dtype: Annotated[str, json_key("dtype")]
    largest_difference: Annotated[float, json_key("largest_difference")]
    mean_difference: Annotated[float, json_key("mean_difference")]
    logit_spread: Annotated[float, json_key("logit_spread")]
    """The standard deviation of the unmerged model's logits."""

    @property
    def has_rounding_loss(self) -> bool:
        return self.dtype != "fp32" and self.mean_difference > self.logit_spread / 100


def merge_adapter(saved_model: SavedModel, dtype: str | None) -> MergeResult:
    """Merge the adapter of `saved_model` into its base model, and write the result to OUTPUT_DIR/merged.

    `dtype` defaults to the training precision, or to fp32 if rounding to that precision loses part of the adapter.
    """
    result = _merge_in_dtype(saved_model, dtype or saved_model.training_precision_spec.precision)
    if dtype or not result.has_rounding_loss:
        return result
    log.info(
        "%s loses part of this adapter, so it is merged in fp32. --dtype %s halves the size.",
        result.dtype,
        result.dtype,
    )
    return _merge_in_dtype(saved_model, "fp32")


def _merge_in_dtype(saved_model: SavedModel, dtype: str) -> MergeResult:
    spec = saved_model.training_precision_spec
    adapter_directory = saved_model.model_reference.directory
    if not (adapter_directory and spec.config.adapter):
        raise UserError("there is no adapter to merge. A full fine-tune already saves a full model.", "adapter")
    if dtype not in DTYPES:
        raise UserError(f'"{dtype}" should be one of {", ".join(DTYPES)}.', "--dtype")
    target_directory = Path(spec.config.output_dir).expanduser() / MERGED_DIRECTORY
    if target_directory.resolve() == Path(spec.config.base_model).resolve():
        raise UserError(
            "the base model is here, and merging would replace it. Choose another output_dir.", str(target_directory)
        )

    merged_model = LazyMergedModel(spec, adapter_directory, saved_model.base_tokenizer)
    probe_ids = saved_model.prompt_builder.encode_prompt(_PROBE_MESSAGES)[-48:]
    expected_logits = merged_model.compute_logits(probe_ids)
    required_bytes = sum(shape.numel() for shape in merged_model.shapes.values()) * DTYPES[dtype].itemsize
    with ownership.replace_path(
        target_directory, required_bytes, may_delete=_is_unchanged_merge, error_type=SafetensorError
    ) as staging_directory:
        staging_directory.mkdir()
        _write_weights(merged_model, DTYPES[dtype], staging_directory)
        _write_config_and_tokenizer(saved_model, merged_model, DTYPES[dtype], staging_directory)
        del merged_model
        actual_logits = LazyMergedModel(spec, staging_directory, None).compute_logits(probe_ids)
        difference = (actual_logits - expected_logits).abs()
        result = MergeResult(
            target_directory, dtype, float(difference.max()), float(difference.mean()), float(expected_logits.std())
        )
        if not difference.isfinite().all():
            raise RunError(f"the merged model's logits are not finite in {dtype}. Try --dtype fp32.")
        checksums = sync_and_checksum(staging_directory)
        manifest = {
            "folder": MERGED_DIRECTORY,
            "source": saved_model.model_reference.name,
            "files": list(checksums),
            "checksums": checksums,
        }
        atomic_io.write_json_atomic(staging_directory / MERGE_FILE, result.to_dict() | manifest)
    return result


def _is_unchanged_merge(directory: Path) -> bool:
    """Return whether `directory` holds a merged model that packtrain wrote, and nothing else."""
    checksums = (atomic_io.read_json(directory / MERGE_FILE) or {}).get("checksums")
    if not checksums or directory.is_symlink():
        return False
    return not ownership.list_foreign_files(directory, checksums, disposable=[MERGE_FILE])


def _write_weights(merged_model: LazyMergedModel, dtype: torch.dtype, directory: Path) -> None:
    """Write the weights to `directory` as safetensors, with an index if there are several shards."""
    shard_keys: list[list[str]] = []
    total_bytes = 0
    for shard in _iter_shards(merged_model, dtype):
        # Other programs expect the tensor names of the original checkpoint.
        shard = {
            name: tensor.contiguous() for name, tensor in revert_weight_conversion(merged_model.model, shard).items()
        }
        save_file(shard, directory / str(len(shard_keys)), {"format": "pt"})
        shard_keys.append(list(shard))
        total_bytes += sum(tensor.nbytes for tensor in shard.values())
        del shard
    # The file names include the shard count, which is known only now.
    if len(shard_keys) == 1:
        (directory / "0").rename(directory / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for shard_index, keys in enumerate(shard_keys):
        file_name = f"model-{shard_index + 1:05}-of-{len(shard_keys):05}.safetensors"
        (directory / str(shard_index)).rename(directory / file_name)
        weight_map |= dict.fromkeys(keys, file_name)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _iter_shards(merged_model: LazyMergedModel, dtype: torch.dtype) -> Iterator[dict[str, Tensor]]:
    """Yield shards of about `MAX_SHARD_BYTES` in `dtype`. Each shard is cleared when the next is requested.

    A shard ends only between layers, as the checkpoint format may fuse several weights of a layer into one tensor.
    """
    shard: dict[str, Tensor] = {}
    for _, layer_tensors in groupby(merged_model.iter_tensors(), key=lambda item: _get_layer_prefix(item[0])):
        if sum(tensor.nbytes for tensor in shard.values()) >= MAX_SHARD_BYTES:
            yield shard
            shard.clear()
        shard.update(
            (name, tensor.to(dtype) if tensor.is_floating_point() else tensor) for name, tensor in layer_tensors
        )
    yield shard


def _get_layer_prefix(weight_name: str) -> str:
    """Return `weight_name` up to its layer index, as in `model.layers.3.`, or all of it if it has no index."""
    return re.sub(r"(\.\d+\.).*", r"\1", weight_name)


def _write_config_and_tokenizer(
    saved_model: SavedModel, merged_model: LazyMergedModel, dtype: torch.dtype, directory: Path
) -> None:
    model = merged_model.model
    tokenizer = saved_model.tokenizer.hf_tokenizer
    model.config.architectures = [type(model).__name__]
    for model_config in (model.config, *(getattr(model.config, name, None) for name in model.config.sub_configs)):
        if model_config:
            model_config.dtype = dtype
    if model._auto_class:
        custom_object_save(model, directory, config=model.config)
    align_special_tokens(model, tokenizer)
    model.config.save_pretrained(directory)
    rewrite_model_config(directory, type(model.config), saved_model.config)
    (directory / "generation_config.json").write_text(saved_model.generation_config.to_json_string())
    tokenizer.chat_template = saved_model.prompt_builder.template or tokenizer.chat_template
    save_tokenizer(tokenizer, directory, saved_model.base_tokenizer.directory)
    for file in saved_model.base_tokenizer.processor_files:
        shutil.copyfile(file, directory / file.name)
