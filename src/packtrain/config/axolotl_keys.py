"""The tables of axolotl keys that packtrain neither implements nor translates. Each key is unneeded or unsupported.

The reasons are user documentation: they appear in messages and in docs/axolotl-keys.md.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


def _index_by_key(table: Mapping[str, str]) -> dict[str, str]:
    """Invert `table`, which maps a reason to whitespace-separated keys, into a mapping from each key to its reason."""
    return {key: reason for reason, keys in table.items() for key in keys.split()}


# These keys request a feature that packtrain lacks. The trained weights do not depend on it, so they log a warning.
WARNED_KEYS = _index_by_key(
    {
        "packtrain logs only metrics and the config, and only to W&B, TensorBoard, MLflow and Prometheus": """
            comet_api_key comet_experiment_config comet_experiment_key comet_mode comet_online comet_project_name
            comet_workspace hf_mlflow_log_artifacts swanlab_api_host swanlab_api_key swanlab_completion_log_interval
            swanlab_completion_max_buffer swanlab_description swanlab_experiment_name swanlab_lark_secret
            swanlab_lark_webhook_url swanlab_log_completions swanlab_log_model swanlab_mode swanlab_project
            swanlab_web_host swanlab_workspace trackio_project_name trackio_run_name trackio_space_id use_comet
            use_swanlab use_trackio wandb_log_model wandb_watch""",
        "evaluation reports loss and accuracy, and eval_table_size generates sample completions": """
            do_bench_eval do_causal_lm_eval dpo_generate_during_eval generate_samples lm_eval_tasks""",
        "sequence_len also limits the length of evaluation examples": "eval_sequence_len",
        "checkpoints are saved according to save_steps, saves_per_epoch and save_minutes, and on a signal": """
            dynamic_checkpoint save_first_step""",
        "tokenized datasets are not pushed to the Hub": "push_dataset_to_hub",
        "the commands packtrain merge-lora and packtrain export convert the final model, and have their own flags": """
            export merge_lora merge_method quantization""",
        "the memory planner may use all of a device's free memory": "gpu_memory_limit max_memory",
        "each epoch trains on every example": "dataloader_drop_last",
    }
)
# These keys are accepted and ignored.
UNNEEDED_KEYS = WARNED_KEYS | _index_by_key(
    {
        "packtrain selects its own kernels": """
            attn_implementation autotune_cache_path autotune_neighborhood autotune_profiles chunked_cross_entropy
            chunked_cross_entropy_num_chunks cut_cross_entropy cut_cross_entropy_accum_c_fp32
            cut_cross_entropy_c_grad_chunk_size deepcompile dsv4_bf16_all dsv4_fp8_lora_kernel
            dsv4_shared_mlp_lora_kernel eager_attention expert_backend experts_implementation
            fa_varlen_kwargs_in_collator flash_attention flash_attn_cross_entropy flash_attn_d512 flash_attn_fuse_mlp
            flash_attn_fuse_qkv flash_attn_rms_norm flash_optimum flex_attention flex_attn_compile_kwargs
            fused_attn_kernel gemma4_hybrid_attn_impl large_head_attention liger_cross_entropy
            liger_fused_linear_cross_entropy liger_glu_activation liger_kernel_impl liger_layer_norm liger_rms_norm
            liger_rms_norm_gated liger_rope liger_swiglu lora_embedding_kernel lora_mlp_kernel lora_o_kernel
            lora_qkv_kernel moe_bnb_fast moe_dequant_chunk_size moe_grouped_backend nf4_backend optim_args.foreach
            optim_args.fused plugins sage_attention sdp_attention sdpa_varlen tiled_mlp tiled_mlp_num_shards
            tiled_mlp_use_original_mlp torch_compile torch_compile_backend torch_compile_mode torch_compile_options
            torch_compile_regional unsloth_cross_entropy_loss unsloth_lora_mlp unsloth_lora_o unsloth_lora_qkv
            unsloth_rms_norm unsloth_rope use_dsv4_kernels use_glm_dsa_kernels use_kernels use_scattermoe use_sonicmoe
            xformers_attention""",
        "batches have no padding, and packing is computed exactly before training": """
            auto_find_batch_size balance_labels batch_flattening eval_sample_packing group_by_length
            label_balance_window_optim_steps max_packed_no_ctx_sequence_len multipack_real_batches pad_to_multiple_of
            pad_to_sequence_len pretrain_multipack_buffer_size sample_packing_eff_est sample_packing_seq_len_multiplier
            sample_packing_sequentially streaming_multipack_buffer_size total_num_tokens total_supervised_tokens""",
        "examples are shuffled for each epoch, and packed documents do not attend to each other": """
            pretrain_multipack_attn pretraining_sample_concatenation shuffle_before_merging_datasets
            shuffle_merged_datasets""",
        "a preference pair's prompt and the reference log-probabilities are always computed only once": """
            dpo_padding_free dpo_use_liger_kernel dpo_use_logits_to_keep precompute_ref_log_probs
            rl_adapter_ref_model""",
        "this information is read from the model's own files": """
            cls_model_config datasets[].template_thinking_key gptq is_falcon_derived_model is_llama_derived_model
            is_mistral_derived_model is_qwen_derived_model lora_fan_in_fan_out model_config_type model_kwargs
            model_quantization_config model_quantization_config_kwargs model_type overrides_of_model_kwargs
            gptq_disable_exllama gptq_groupsize gptq_model_v1 tokenizer_type tokenizer_use_fast type_of_model""",
        "packtrain manages the loading, device placement and saving of the weights itself": """
            accelerator_config base_model_ignore_patterns bnb_4bit_compute_dtype bnb_4bit_quant_storage
            bnb_config_kwargs.bnb_4bit_compute_dtype bnb_config_kwargs.bnb_4bit_quant_storage
            bnb_config_kwargs.llm_int8_threshold ddp ddp_backend ddp_broadcast_buffers ddp_bucket_cap_mb
            embeddings_skip_upcast experimental_skip_move_to_device fp32_norm_classes
            fp32_norms fsdp_final_state_dict_type fsdp_version full_finetune gradient_checkpointing_kwargs
            hf_use_auth_token layer_offloading local_rank lora_on_cpu low_cpu_mem_usage offload_folder ple_cpu_offload
            qlora_sharded_model_loading remove_unused_columns save_safetensors selective_checkpointing
            tokenizer_save_jinja_files torchdistx_path use_auth_token""",
        "packtrain manages its own workers, caches and timeouts": """
            dataloader_num_workers dataloader_persistent_workers dataloader_pin_memory dataloader_prefetch_factor
            dataset_keep_in_memory dataset_num_proc dataset_processes datasets[].preprocess_shards ddp_timeout
            gc_collect_steps gc_steps num_dataset_shards_to_save preprocess_iterable preprocessing_num_workers
            sample_packing_bin_size sample_packing_group_size sample_packing_mp_start_method torch_empty_cache_steps""",
        "packtrain does this by default": """
            eval_on_start freeze_mm_modules full_determinism include_tkps
            include_tokens_per_second lora_fp32_gradients mean_resizing_embeddings peft_autocast_adapter_dtype
            peft_ensure_weight_tying""",
        "reasoning in think tags is always separated from the response": "datasets[].split_thinking",
        "the best model is the one with the lowest eval loss": "greater_is_better metric_for_best_model",
        "it configures a feature that can only be enabled by another key, which is unsupported": """
            adam_beta3 adam_epsilon2 bench_dataset bench_split center_rewards_coefficient datasets[].input_fraction
            datasets[].input_transform datasets[].length datasets[].logprobs_field datasets[].max_input_id
            datasets[].max_turns datasets[].min_input_id datasets[].min_turn_length datasets[].min_turns datasets[].seed
            datasets[].sequence_length datasets[].temperature dense_mixer dion_lr dion_momentum dion_rank_fraction
            dion_rank_multiple_of eaft_alpha eaft_k expert_parallel_backend expert_parallel_dispatch_chunks
            expert_parallel_fallback_on_unsupported expert_parallel_num_nvl_bytes expert_parallel_num_rdma_bytes
            expert_parallel_save_dispatch expert_parallel_token_capacity fp8_config fp8_enable_fsdp_float8_all_gather
            grokfast_alpha grokfast_lamb heads_k_stride
            image_resize_algorithm image_size jagged_restart_anneal_steps jagged_restart_warmup_steps
            lisa_layers_attribute lisa_step_interval log_sweep_max_lr log_sweep_min_lr
            lr_div_factor mixlora_expert_lora_alpha mixlora_expert_lora_dropout mixlora_expert_lora_r
            mixlora_jitter_noise mixlora_num_experts mixlora_router_aux_loss_coef mixlora_router_init_range
            mixlora_top_k nvfp4_merge_aware_start_step optim_target_modules pose_max_context_len pose_num_chunks
            pose_split_on_token_ids processor_kwargs qgalore_cos_threshold qgalore_gamma_proj qgalore_proj_bits
            qgalore_proj_group_size qgalore_proj_quant qgalore_proj_type qgalore_queue_size qgalore_rank qgalore_scale
            qgalore_update_proj_gap ray_num_workers ray_run_name relora_anneal_steps relora_cpu_offload
            relora_prune_method relora_prune_ratio relora_warmup_steps resources_per_worker ring_attn_func
            role_boundaries scaling_softmax_bias scaling_softmax_factor spectrum_model_name spectrum_top_fraction
            vllm""",
        "it configures axolotl's own logging, evaluations or Gradio interface": """
            eval_causal_lm_metrics generation_do_sample generation_max_new_tokens generation_prompt_ratio
            generation_temperature generation_top_k generation_top_p gradio_max_new_tokens gradio_server_name
            gradio_server_port gradio_share gradio_temperature gradio_title lm_eval_batch_size lm_eval_model
            lm_eval_post_train logging_nan_inf_filter num_generation_samples sync_profiler_start_step
            sync_profiler_steps""",
        "axolotl computes it at launch": """
            axolotl_config_path capabilities device env_capabilities is_preprocess world_size""",
        "it has no effect on training in axolotl either": """
            checkpoint_dir datasets[].conversation datasets[].field_human datasets[].field_model datasets[].input_format
            datasets[].trust_remote_code debug disable_tqdm do_eval do_train eta_min eval_accumulation_steps log_level
            logging_dir logging_first_step logging_strategy max_prompt_len overwrite_output_dir padding_side
            prediction_loss_only strict test_value torch_distributed_port torch_dtype use_cache""",
    }
)


class ValueConstraint(NamedTuple):
    """The values for which a key of UNNEEDED_KEYS is accepted. Ignoring any other value would change the result."""

    predicate: Callable[[Any], bool]
    reason: str


_PLUGINS = ("CutCrossEntropyPlugin", "KernelsPlugin", "LigerPlugin", "LMEvalPlugin", "SwanLabPlugin")
_LOADING_ARGUMENTS = ("attn_implementation", "dtype", "low_cpu_mem_usage", "torch_dtype", "use_cache")
_LANGUAGE_MODEL_CONSTRAINT = ValueConstraint(
    lambda value: "Classification" not in str(value), "packtrain does not train classifiers"
)
_LOADING_ARGUMENTS_CONSTRAINT = ValueConstraint(
    lambda value: isinstance(value, dict) and set(value) <= set(_LOADING_ARGUMENTS),
    f"only {', '.join(_LOADING_ARGUMENTS)} are accepted; model_config overrides the model's config",
)
# These two apply only to a run that selects a best model.
BEST_MODEL_CONSTRAINTS = {
    "greater_is_better": ValueConstraint(lambda value: value is False, UNNEEDED_KEYS["greater_is_better"]),
    "metric_for_best_model": ValueConstraint(
        lambda value: value in ("eval_loss", "loss"), UNNEEDED_KEYS["metric_for_best_model"]
    ),
}
VALUE_CONSTRAINTS = {
    "accelerator_config": ValueConstraint(
        lambda value: isinstance(value, dict) and not value.get("split_batches"), "split_batches is not accepted"
    ),
    "model_kwargs": _LOADING_ARGUMENTS_CONSTRAINT,
    "model_quantization_config": ValueConstraint(lambda value: value == "Mxfp4Config", "only Mxfp4Config is accepted"),
    "model_type": _LANGUAGE_MODEL_CONSTRAINT,
    "overrides_of_model_kwargs": _LOADING_ARGUMENTS_CONSTRAINT,
    "plugins": ValueConstraint(
        lambda value: isinstance(value, list) and all(str(plugin).endswith(_PLUGINS) for plugin in value),
        f"the only plugins accepted are {', '.join(_PLUGINS)}",
    ),
    "type_of_model": _LANGUAGE_MODEL_CONSTRAINT,
    **BEST_MODEL_CONSTRAINTS,
}

# These keys are rejected unless they are disabled, because ignoring them would change the training result.
UNSUPPORTED_KEYS = _index_by_key(
    {
        "the supported objectives are the standard forms of supervised fine-tuning, DPO, IPO, ORPO, SimPO and KTO": """
            datasets[].max_completion_length datasets[].step_separator datasets[].train_on_last_step_only diffusion
            diffusion_decision diffusion_lm dpo_ld_alpha dpo_loss_weights dpo_norm_loss dpo_use_weighting ebft kd_alpha
            kd_beta kd_ce_alpha kd_normalize_topk kd_online_server kd_online_server_base_url kd_online_timeout
            kd_online_topk kd_temperature kd_temperature_min kd_trainer label_smoothing_factor liger_use_token_scaling
            nemo_gym_auto_clone nemo_gym_auto_start nemo_gym_config_paths nemo_gym_datasets nemo_gym_dir
            nemo_gym_enabled nemo_gym_head_port nemo_gym_max_turns nemo_gym_model_name nemo_gym_multi_turn
            nemo_gym_run_timeout nemo_gym_server_timeout nemo_gym_verify_timeout num_labels process_reward_model
            reward_model use_dft use_eaft""",
        "packtrain trains on text only": "processor_type skip_prepare_dataset",
        "the model is pushed to the main branch of hub_model_id": "hub_revision",
        "only linear layers are quantized, with bitsandbytes' nf4, fp4 or int8": """
            bnb_config_kwargs.llm_int8_has_fp16_weight dsv4_fp4_grouped_mode dsv4_fp8_nonexpert_mode fp8
            gemma4_fp8_nonexpert gemma4_nf4_nonexpert llama4_linearized_experts llmcompressor nonexpert_quantization
            nvfp4_merge_aware qat quantize_moe_experts use_onebitllms""",
        "only data parallelism is supported, with DDP, DeepSpeed or FSDP": """
            context_parallel context_parallel_size context_parapllel_size coreweave dp_replicate_size dp_shard_size
            expert_parallel_size hatchery sequence_parallel_degree tensor_parallel_size use_ray""",
        "this training method is not implemented": """
            jagged_restart_steps lisa_n_layers mora peft peft_layer_replication reinit_weights relora relora_steps
            s2_attention scaling_softmax trainer_cls use_pose""",
        "all adapted layers have the same lora_r and lora_alpha": "lora_alpha_pattern lora_rank_pattern",
        "embeddings are not removed or reinitialized; they are trained for added tokens or by lora_modules_to_save": """
            fix_untrained_tokens peft_trainable_token_indices shrink_embeddings""",
        "all parameters share one learning rate, except with loraplus_lr_ratio": """
            embedding_lr embedding_lr_scale loraplus_lr_embedding lr_groups""",
        "lr_scheduler has no such schedule": "cosine_constant_lr_ratio lr_quadratic_warmup",
        "examples are trained in shuffled order": "curriculum_sampling",
        "a dataset's split selects rows, as in train[1000:], and its weight selects a random fraction": """
            dataset_shard_idx dataset_shard_num datasets[].shards_idx datasets[].skip""",
        "the model's config is read from base_model, and model_config overrides its values": "base_model_config",
    }
)
# The value at which an unsupported key has no effect and is accepted, in addition to false, 0 and empty values.
NEUTRAL_VALUES: dict[str, Any] = {
    "hub_revision": "main",
    "loraplus_lr_embedding": 1e-6,
    **{key: 1 for key in UNSUPPORTED_KEYS if key.endswith(("_size", "_degree", "_scale", "_shard_num"))},
}
