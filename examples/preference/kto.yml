# Trains with KTO on unpaired completions, each labeled true (desirable) or false (undesirable).
# Needs a CPU and 8 GB of memory.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
datasets:
  - path: labelled.jsonl
    type: chat_template
val_set_size: 0.1
output_dir: outputs/kto

rl: kto
rl_beta: 0.1
# Raise the weight of the rarer label until weight times example count is about equal for both labels.
kto_desirable_weight: 1
kto_undesirable_weight: 1

adapter: lora
lora_r: 16
lora_alpha: 32
lora_target_linear: true

sequence_len: 1024
batch_size: 16
gradient_checkpointing: true
learning_rate: 5e-5
