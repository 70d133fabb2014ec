"""Writes the demo's data, trains on it, and shows answers to unseen requests before and after."""

import subprocess
import sys
from pathlib import Path

import helpdesk
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

import packtrain

CONFIG = Path(__file__).with_name("config.yml")


def answers(model: torch.nn.Module, tokenizer: AutoTokenizer) -> list[str]:
    chats = [helpdesk.ask(request) for request in helpdesk.UNSEEN]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=16, do_sample=False)
    return tokenizer.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def main() -> None:
    config = packtrain.check(CONFIG)
    helpdesk.write(Path(config.datasets[0].path))
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--quiet", "--num_processes=1", "--num_machines=1"]
    launch += ["--mixed_precision=no", "--dynamo_backend=no"]
    subprocess.run([*launch, "-m", "packtrain.cli.train", CONFIG, "--overwrite"], check=True)

    # From here on it is stock transformers and peft.
    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(config.output_dir, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(config.base_model, dtype=torch.float32)
    before = answers(model, tokenizer)
    after = answers(PeftModel.from_pretrained(model, config.output_dir), tokenizer)
    for request, old, new in zip(helpdesk.UNSEEN, before, after, strict=True):
        print(f"\n{request}\n  before: {' '.join(old.split())}\n  after:  {new}")
    right = [sum(map(str.__eq__, each, helpdesk.UNSEEN.values())) for each in (before, after)]
    print(f"\nRight on {len(after)} unseen requests: {right[0]} before, {right[1]} after.")


if __name__ == "__main__":
    main()
