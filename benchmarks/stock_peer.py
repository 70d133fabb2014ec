"""Implements evaluate, merge-lora and inference directly with transformers and peft, as a baseline.

python stock_peer.py evaluate|merge|generate ADAPTER [ROWS.jsonl]
"""

import json
import sys
from pathlib import Path

import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

task, adapter, *input_paths = sys.argv[1:]
rows = [json.loads(line) for name in input_paths for line in Path(name).read_text().splitlines()]
model = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.bfloat16 if task == "merge" else torch.float32)
tokenizer = AutoTokenizer.from_pretrained(adapter, padding_side="left")

with torch.inference_mode():
    if task == "merge":
        model.merge_and_unload().save_pretrained("stock-merged")
        tokenizer.save_pretrained("stock-merged")
    elif task == "evaluate":
        print(sum(model(**{key: torch.tensor([row[key]]) for key in ("input_ids", "labels")}).loss for row in rows))
    else:
        for start in range(0, len(rows), 8):
            chats = [row["messages"][:-1] for row in rows[start : start + 8]]
            inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
            print(tokenizer.batch_decode(model.generate(**inputs, max_new_tokens=32, do_sample=False)))
