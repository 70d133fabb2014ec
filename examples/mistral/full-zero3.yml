# Fully fine-tunes the Mistral 7B base model with DeepSpeed ZeRO-3, using the ChatML template.
# Needs four 48 GB GPUs (estimated), and the deepspeed extra.
base_model: mistralai/Mistral-7B-v0.1
datasets:
  - path: chats.jsonl
    type: chat_template
val_set_size: 0.05
output_dir: outputs/mistral-full-zero3

chat_template: chatml
tokens: ["<|im_start|>"]
special_tokens:
  eos_token: "<|im_end|>"
deepspeed: zero3.json

sequence_len: 4096
sample_packing: true
micro_batch_size: 1
gradient_accumulation_steps: 2
gradient_checkpointing: true
num_epochs: 2
learning_rate: 5e-6
