# Trains a LoRA adapter on the text decoder of Gemma 3 4B. The vision tower stays frozen.
# Needs one 16 GB GPU with bf16 (estimated), and HF_TOKEN for the gated model.
base_model: google/gemma-3-4b-it
datasets:
  - path: chats.jsonl
    type: chat_template
val_set_size: 0.05
output_dir: outputs/gemma-3-lora

adapter: lora
lora_r: 16
lora_alpha: 32
lora_dropout: 0.05
lora_target_linear: true

sequence_len: 2048
sample_packing: true
micro_batch_size: 1
gradient_accumulation_steps: 4
gradient_checkpointing: true
num_epochs: 2
learning_rate: 2e-4
