# Fine-tunes SmolLM2-135M to route requests to tools. It runs on any CPU, and scripts/demo writes its data.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
datasets:
  - path: outputs/demo-data.jsonl
    type: chat_template
val_set_size: 12
output_dir: outputs/demo

adapter: lora
lora_r: 16
lora_alpha: 32
lora_target_linear: true

sequence_len: 2048
sample_packing: true
micro_batch_size: 1
gradient_accumulation_steps: 2
num_epochs: 2
learning_rate: 1e-3
warmup_steps: 2
