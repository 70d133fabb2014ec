"""Tests the cache key of tokenized datasets, and recovery from corrupt or interrupted builds."""

import shutil
import subprocess
import time

import pytest

from tests import processes, tiny
from tests.data.decoding import get_tokens_and_masks

CHAT = [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)


@pytest.fixture
def list_token_files(tmp_path):
    return lambda: sorted((tmp_path / "last_run_prepared").glob("*/tokens.bin"))


@pytest.fixture
def prepare_chat(prepare_dataset, tmp_path):
    (tmp_path / "t.jinja").write_text(TEMPLATE)
    return lambda rows=CHAT, **overrides: prepare_dataset(
        rows, dataset={"type": "chat_template"}, chat_template_jinja="t.jinja", **overrides
    )


def test_cache_key_depends_only_on_content(prepare_chat, list_token_files, tmp_path, tiny_llama):
    expected = get_tokens_and_masks(prepare_chat())
    mtime_ns = list_token_files()[0].stat().st_mtime_ns
    model_copy = shutil.copytree(tiny_llama, tmp_path / "moved")
    cached_data = prepare_chat(name="other.jsonl", base_model=str(model_copy), output_dir="x", learning_rate=1, seed=3)
    assert get_tokens_and_masks(cached_data) == expected
    assert cached_data.train.get_source_location(0) == "other.jsonl:1"
    assert [path.stat().st_mtime_ns for path in list_token_files()] == [mtime_ns]


def test_changed_data_template_or_tokenizer_invalidates_cache(prepare_chat, list_token_files, tmp_path, tiny_llama):
    model = str(shutil.copytree(tiny_llama, tmp_path / "model"))
    results = [get_tokens_and_masks(prepare_chat(base_model=model))]
    results.append(get_tokens_and_masks(prepare_chat(CHAT * 2, base_model=model)))
    (tmp_path / "t.jinja").write_text(TEMPLATE.replace(":", "="))
    results.append(get_tokens_and_masks(prepare_chat(base_model=model)))
    tiny.make_tokenizer(("<|im_end|>",)).save_pretrained(model)
    results.append(get_tokens_and_masks(prepare_chat(base_model=model)))
    results.append(get_tokens_and_masks(prepare_chat(base_model=model, train_on_inputs=True)))
    assert len(set(map(str, results))) == len(list_token_files()) == 5


def test_corrupt_cache_is_rebuilt(prepare_chat, list_token_files):
    expected = get_tokens_and_masks(prepare_chat())
    list_token_files()[0].write_bytes(b"\0\0\0\0")
    assert get_tokens_and_masks(prepare_chat()) == expected


@pytest.mark.slow
def test_killed_and_concurrent_builds_leave_one_complete_store(config, tmp_path):
    tiny.write_rows(tmp_path / "rows.jsonl", [{"input_ids": [1, 2 + index % 300]} for index in range(100_000)])
    command = [
        processes.BIN_DIRECTORY / "packtrain",
        "preprocess",
        processes.write_config(tmp_path / "config.yml", config),
    ]
    cache_directory = tmp_path / "cache"
    with subprocess.Popen(command) as killed_process:
        while killed_process.poll() is None and not list(cache_directory.glob("*.partial/tokens.bin")):
            time.sleep(0.005)
        killed_process.kill()
    assert [directory.suffix for directory in cache_directory.glob("*/")] == [".partial"]

    builders = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in range(3)]
    assert all("100,000 kept" in builder.communicate()[1] for builder in builders)
    (store_directory,) = cache_directory.glob("*/")
    assert (store_directory / "tokens.bin").stat().st_size == 100_000 * 2 * 4


def test_full_disk_is_reported_and_leaves_no_partial_cache(config, tmp_path):
    config_path = processes.write_config(tmp_path / "config.yml", config)
    result = processes.run_packtrain(
        "preprocess", config_path, expected_status=2, preexec_fn=processes.make_file_size_limiter(100)
    )
    assert "cannot write the cache" in result.stderr
    assert not list((tmp_path / "cache").glob("*/"))
