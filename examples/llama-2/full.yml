# Fully fine-tunes Llama 2 7B, with 8-bit optimizer state.
# Needs one 80 GB GPU (estimated).
base_model: NousResearch/Llama-2-7b-hf
datasets:
  - path: tatsu-lab/alpaca
    type: alpaca
val_set_size: 0.02
output_dir: outputs/llama-2-full

optimizer: adamw_bnb_8bit

sequence_len: 4096
sample_packing: true
micro_batch_size: 1
gradient_accumulation_steps: 4
gradient_checkpointing: true
num_epochs: 1
learning_rate: 2e-5
