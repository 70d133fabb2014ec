# Trains a LoRA adapter on Llama 3.1 8B Instruct with your own conversations.
# Needs one 24 GB GPU (estimated), and HF_TOKEN for the gated model.
base_model: meta-llama/Llama-3.1-8B-Instruct
datasets:
  - path: chats.jsonl
    type: chat_template
val_set_size: 0.05
output_dir: outputs/llama-3-lora

adapter: lora
lora_r: 16
lora_alpha: 32
lora_dropout: 0.05
lora_target_linear: true

sequence_len: 4096
sample_packing: true
micro_batch_size: 1
gradient_accumulation_steps: 4
gradient_checkpointing: true
num_epochs: 2
learning_rate: 2e-4
