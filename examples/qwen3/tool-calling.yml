# Trains a LoRA adapter on Qwen3 4B with conversations that have a "tools" list. Conversations with the same tools
# are batched together, so that their common prefix is computed once.
# Needs one 24 GB GPU (estimated).
base_model: Qwen/Qwen3-4B
datasets:
  - path: tool_chats.jsonl
    type: chat_template
val_set_size: 0.05
output_dir: outputs/qwen3-tool-calling

adapter: lora
lora_r: 16
lora_alpha: 32
lora_dropout: 0.05
lora_target_linear: true
group_by_prefix: true

sequence_len: 8192
sample_packing: true
micro_batch_size: 1
gradient_accumulation_steps: 2
gradient_checkpointing: true
num_epochs: 2
learning_rate: 2e-4
