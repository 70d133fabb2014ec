# Trains a QLoRA adapter on Llama 3.3 70B Instruct, sharded with FSDP.
# Needs two 80 GB GPUs (estimated), because each holds the full 4-bit model during loading, and HF_TOKEN.
base_model: meta-llama/Llama-3.3-70B-Instruct
datasets:
  - path: chats.jsonl
    type: chat_template
val_set_size: 0.05
output_dir: outputs/llama-3-qlora-fsdp

adapter: qlora
lora_r: 16
lora_alpha: 32
lora_dropout: 0.05
lora_target_linear: true
fsdp_config:
  transformer_layer_cls_to_wrap: LlamaDecoderLayer

sequence_len: 2048
sample_packing: true
micro_batch_size: 1
gradient_accumulation_steps: 4
gradient_checkpointing: true
num_epochs: 1
learning_rate: 1e-4
