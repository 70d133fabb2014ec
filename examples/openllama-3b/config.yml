# Fully fine-tunes OpenLLaMA 3B on Alpaca instructions.
# Needs one 40 GB GPU with bf16 (estimated).
base_model: openlm-research/open_llama_3b_v2
datasets:
  - path: tatsu-lab/alpaca
    type: alpaca
val_set_size: 0.02
output_dir: outputs/openllama-3b-config

sequence_len: 1024
sample_packing: true
micro_batch_size: 2
gradient_accumulation_steps: 4
gradient_checkpointing: true
num_epochs: 2
learning_rate: 2e-5
