# Trains a QLoRA adapter on OpenLLaMA 3B.
# Needs one 6 GB GPU (estimated).
base_model: openlm-research/open_llama_3b_v2
datasets:
  - path: tatsu-lab/alpaca
    type: alpaca
val_set_size: 0.02
output_dir: outputs/openllama-3b-qlora

adapter: qlora
lora_r: 8
lora_alpha: 16
lora_dropout: 0.05
lora_target_linear: true

sequence_len: 1024
sample_packing: true
micro_batch_size: 1
gradient_accumulation_steps: 8
gradient_checkpointing: true
num_epochs: 2
learning_rate: 2e-4
