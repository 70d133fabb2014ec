# Trains with SimPO, which compares length-normalized log-probabilities and needs no reference model.
# Needs a CPU and 8 GB of memory.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
datasets:
  - path: pairs.jsonl
    type: chat_template
val_set_size: 0.1
output_dir: outputs/simpo

rl: simpo
rl_beta: 2
simpo_gamma: 1

adapter: lora
lora_r: 16
lora_alpha: 32
lora_target_linear: true

sequence_len: 1024
batch_size: 8
gradient_checkpointing: true
learning_rate: 2e-5
