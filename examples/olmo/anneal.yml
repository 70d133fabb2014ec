# Anneals OLMo 2 1B on a mixture of pretokenized shards, with the learning rate decaying linearly to zero.
# Needs one 40 GB GPU (estimated). More GPUs shorten the run.
base_model: allenai/OLMo-2-0425-1B
pretraining_dataset:
  - path: shards/web/*.npy
    weight: 3
  - path: shards/math/*.npy
    weight: 1
max_tokens: 1_000_000_000
output_dir: outputs/olmo-anneal

sequence_len: 4096
micro_batch_size: 2
gradient_accumulation_steps: 64
gradient_checkpointing: true
master_weights: true
learning_rate: 7e-5
lr_scheduler: linear
warmup_steps: 0
adam_beta2: 0.95
weight_decay: 0.1
save_steps: 200
