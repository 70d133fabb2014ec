"""Tests exported GGUF models by serving them with llama-server on loopback."""

import json
import runpy
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import packtrain
from tests import families, processes, reference, tiny

DEMO = Path(__file__).parents[2] / "examples/demo"
TEXTS = ["Hello, world!  It's 2027.\n\n\tcafé 天气 🙂 x=12345;", " leading space", "I'LL don't\r\nstop   "]
needs_server = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on the PATH")
pytestmark = pytest.mark.slow


@contextmanager
def run_llama_server(file):
    port = processes.find_free_port()

    def post_json(path, **body):
        request = Request(
            f"http://127.0.0.1:{port}/{path}", json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        with build_opener(ProxyHandler({})).open(request, timeout=120) as response:
            return json.load(response)

    command = ["llama-server", "--model", file, "--host", "127.0.0.1", "--port", str(port), "--offline", "--jinja"]
    log = file.with_suffix(".log")
    with (
        log.open("w") as log_file,
        subprocess.Popen([*command, "-c", "2048", "-np", "1", "-t", "1"], stdout=log_file, stderr=log_file) as server,
    ):
        try:
            for _ in range(600):
                assert server.poll() is None, log.read_text(errors="replace")[-2000:]
                with suppress(OSError):
                    post_json("tokenize", content="a")
                    break
                time.sleep(0.1)
            yield post_json
        finally:
            server.kill()


@needs_server
def test_exported_demo_model_matches_inference_in_llama_server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    helpdesk = runpy.run_path(DEMO / "helpdesk.py")
    helpdesk["write"](Path("outputs/demo-data.jsonl"))
    # A few steps are enough to learn the output format.
    config = packtrain.check(
        DEMO / "config.yml", max_steps=4, gradient_accumulation_steps=1, val_set_size=0, warmup_steps=0
    )
    packtrain.train(config)
    session = packtrain.inference(config, max_new_tokens=24, bf16=False)
    chats = [helpdesk["ask"](request) for request in helpdesk["UNSEEN"]][:3]
    answers = [completion.text for (completion,) in session.iter_completions(("", chat) for chat in chats)]
    with run_llama_server(packtrain.export(config)) as post_json:
        for text in TEXTS:
            assert post_json("tokenize", content=text)["tokens"] == session.saved_model.tokenizer.hf_tokenizer.encode(
                text
            )
        for chat, answer in zip(chats, answers, strict=True):
            prompt = post_json("apply-template", messages=chat)["prompt"]
            assert post_json("tokenize", content=prompt, add_special=True)[
                "tokens"
            ] == session.prompt_builder.encode_prompt(chat)
            (choice,) = post_json("v1/chat/completions", messages=chat, temperature=0, max_tokens=24)["choices"]
            assert (choice["message"]["content"], choice["finish_reason"]) == (answer, "stop")


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 100.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}
ARCHITECTURES = {
    "Llama 3's rotary scaling": (
        "llama",
        "f16",
        {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}},
    ),
    "Mistral": ("mistral", "f16", {"head_dim": 32}),
    "Qwen2": ("qwen2", "q8_0", {"tie_word_embeddings": True}),
    "Qwen3 with YaRN": ("qwen3", "f16", {"rope_parameters": YARN | {"original_max_position_embeddings": 64}}),
}


@needs_server
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_exported_architecture_matches_transformers_logprobs(chats, tmp_path, name):
    family, quantization, shape = ARCHITECTURES[name]
    base_directory = tiny.make_model(tmp_path / "base", family, **{"hidden_size": 64, "head_dim": 16} | shape)
    chats |= {"base_model": base_directory, "max_steps": 2} | ({"adapter": "lora"} if family != "mistral" else {})
    output_directory = packtrain.train(chats)
    ids = tiny.make_shared_prefix_rows()[-1]["input_ids"]
    model = (
        reference.load_reference_model(base_directory, output_directory)
        if "adapter" in chats
        else reference.load_reference_model(output_directory)
    )
    expected = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1)
    with run_llama_server(packtrain.export(chats, quantization=quantization)) as post_json:
        (served,) = post_json("completion", prompt=ids, n_predict=1, n_probs=20, grammar='root ::= "a"')[
            "completion_probabilities"
        ]
    errors = [entry["logprob"] - expected[entry["id"]].item() for entry in served["top_logprobs"]]
    assert len(errors) == 20 and np.abs(errors).mean() < (0.15 if quantization == "q8_0" else 0.02)


def make_regex_tokenizer(pattern):
    """Each case combines a model family's pre-tokenizer with SmolLM2's vocabulary."""
    from tokenizers import Regex, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    backend = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").backend_tokenizer
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>")


@needs_server
@pytest.mark.parametrize("name", ["phi-3", "mistral_v1", "qwen2", "llama3", "tekken"])
def test_exported_tokenizer_matches_transformers(chats, tmp_path, corpus, name):
    from importlib.resources import files

    from transformers.convert_slow_tokenizer import TikTokenConverter
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

    directory = tmp_path / "tokenizer"
    if name in ("phi-3", "mistral_v1"):
        shutil.copytree(corpus / "tokenizers" / name, directory, copy_function=shutil.copyfile)
        if name == "mistral_v1":
            (directory / "tokenizer_config.json").write_text(
                '{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}'
            )
        chats["chat_template"] = name.partition("-")[0]
    else:
        tekken = json.loads((files("mistral_common") / "data/tekken_240718.json").read_bytes())["config"]["pattern"]
        make_regex_tokenizer(
            {"qwen2": PRETOKENIZE_REGEX, "llama3": TikTokenConverter().pattern, "tekken": tekken}[name]
        ).save_pretrained(directory)
    chats |= {"tokenizer_config": str(directory), "max_steps": 1, "tokens": ["<new>"]}
    packtrain.train(chats)
    prompts = packtrain.inference(chats).prompt_builder
    with run_llama_server(packtrain.export(chats)) as post_json:
        for text in [*TEXTS, "a <new>b"]:
            chat = [{"role": "user", "content": text}]
            prompt = post_json("apply-template", messages=chat)["prompt"]
            assert post_json("tokenize", content=prompt, add_special=True)["tokens"] == prompts.encode_prompt(chat)


def test_unsupported_architecture_error_names_llama_cpp_converter(config, tmp_path):
    config |= {"base_model": families.make_family_model(tmp_path / "base", "GPT-2"), "max_steps": 1}
    packtrain.train(config)
    with pytest.raises(packtrain.UserError, match=r"not this gpt2.*convert_hf_to_gguf\.py"):
        packtrain.export(config)


def test_modelfile_escapes_template_literals(chats):
    chats |= {"chat_template": None, "max_steps": 1}
    turns = '{% for m in messages %}{{ \'"""{{\' + m.role + m.content }}<|im_end|>{% endfor %}'
    chats["chat_template_jinja"] = turns + '{{ \'"""{{assistant\' if add_generation_prompt }}'
    packtrain.train(chats)
    text = packtrain.export(chats).with_name("Modelfile").read_text()
    assert text.count('"""') == 2
    assert r'{{ "<|im_end|>\"\"\"{{assistant" }}' in text
    assert "FROM ./model-f16.gguf" in text and 'PARAMETER stop "<|im_end|>"' in text
