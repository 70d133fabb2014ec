# Trains a LoRA adapter on SmolLM2 with your own conversations.
# Needs a CPU and 6 GB of memory.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
datasets:
  - path: chats.jsonl
    type: chat_template
val_set_size: 0.05
output_dir: outputs/smollm2-lora

adapter: lora
lora_r: 16
lora_alpha: 32
lora_dropout: 0.05
lora_target_linear: true

sequence_len: 2048
sample_packing: true
micro_batch_size: 1
gradient_accumulation_steps: 4
num_epochs: 2
learning_rate: 2e-4
evals_per_epoch: 2
