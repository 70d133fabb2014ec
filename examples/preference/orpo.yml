# Trains with ORPO, which combines supervised and preference losses in one run and needs no reference model.
# Needs a CPU and 8 GB of memory.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
datasets:
  - path: pairs.jsonl
    type: chat_template
val_set_size: 0.1
output_dir: outputs/orpo

rl: orpo
orpo_alpha: 0.1

adapter: lora
lora_r: 16
lora_alpha: 32
lora_target_linear: true

sequence_len: 1024
batch_size: 8
gradient_checkpointing: true
learning_rate: 1e-4
