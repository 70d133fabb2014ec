"""Tests token shards and streamed pretraining datasets."""

import os
from pathlib import Path

import numpy as np
import pytest

import packtrain
from packtrain.data.cache import shard_summary
from packtrain.data.prepare import find_run_data
from packtrain.data.sources.in_memory import InMemoryData
from tests import reference, tiny

TOKENS = np.random.default_rng(0).integers(0, tiny.VOCAB_SIZE, 1000)


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32])
@pytest.mark.parametrize("has_header", [False, True])
def test_token_shards_are_read_without_caching(prepare_dataset, dtype, has_header):
    for name, shard in (("a.npy", TOKENS[:641]), ("b.npy", TOKENS[641:-1])):
        np.save(name, shard.astype(dtype)) if has_header else shard.astype(dtype).tofile(name)
    data = prepare_dataset(None, "*.npy", sequence_len=64)
    assert np.concatenate([branch.ids for (branch,) in data.train]).tolist() == TOKENS[:-1].tolist()
    assert data.train.sizes.tolist() == [64] * 9 + [63, 2] + [64] * 5 + [38]
    assert data.train.get_source_location(12) == "b.npy:65"
    assert not Path("last_run_prepared").exists()


def test_stream_is_read_only_up_to_token_budget(config, tmp_path):
    """The file ends with an invalid byte, far beyond the rows that the run needs."""
    path = tmp_path / "corpus.jsonl"
    tiny.write_rows(path, [{"text": f"{index:09}"} for index in range(30_000)])
    path.write_bytes(path.read_bytes() + b"\xff")
    config |= {"datasets": None, "pretraining_dataset": str(path), "sequence_len": 40, "batch_size": 2, "max_steps": 5}
    assert packtrain.preprocess(config).train.token_counts.sum() == 400
    for rank_count in (1, 3):
        estimate = packtrain.plan(config, num_processes=rank_count)
        assert (estimate.total_steps, estimate.tokens, estimate.epochs) == (5, 400 * rank_count, 1)


def test_token_budget_is_split_across_streams_by_weight(config, tmp_path):
    np.save(tmp_path / "shard.npy", TOKENS.astype(np.uint16))
    text_path = tiny.write_rows(tmp_path / "text.jsonl", [{"text": f"{index:09}"} for index in range(100)])
    streams = [{"path": text_path}, {"path": str(tmp_path / "shard.npy"), "weight": 3}]
    train = packtrain.preprocess(
        config, datasets=None, pretraining_dataset=streams, sequence_len=10, max_tokens=400
    ).train
    assert np.bincount(train.dataset_indices, train.token_counts).tolist() == [100, 300]


def test_annealing_decays_learning_rate_to_zero_at_max_tokens(config, tmp_path):
    TOKENS.astype(np.uint16).tofile(tmp_path / "shard.npy")
    config |= {"datasets": [{"path": str(tmp_path / "shard.npy")}], "sequence_len": 50, "batch_size": 2}
    records = reference.read_metrics(packtrain.train(config, max_tokens=350, lr_scheduler="linear", warmup_steps=0))
    assert [record["tokens"] for record in records] == [100] * 4
    assert [record["learning_rate"] for record in records] == pytest.approx([0.1, 0.075, 0.05, 0.025])


def test_long_document_does_not_exceed_token_budget(config, tmp_path):
    document_path = tiny.write_rows(tmp_path / "book.jsonl", [{"text": "x" * 5000}])
    assert (
        packtrain.preprocess(
            config, datasets=None, pretraining_dataset=document_path, sequence_len=10, max_tokens=50
        ).train.token_counts.sum()
        == 50
    )


def test_edit_late_in_stream_invalidates_cache(config, tmp_path):
    config |= {"datasets": None, "pretraining_dataset": tmp_path / "padded.jsonl", "max_tokens": 60}
    for letter in "xy":
        tiny.write_rows(
            tmp_path / "padded.jsonl",
            [{"text": "a" if index < 20 else letter, "meta": "m" * 10**5} for index in range(40)],
        )
        data = packtrain.preprocess(config)
        assert data.tokenizer.hf_tokenizer.decode(data.train[-1][0].ids[0]) == letter


@pytest.mark.parametrize("token_count", [200_000, 9_000_000])
def test_edit_in_middle_of_shard_changes_fingerprint(prepare_dataset, token_count):
    tokens = np.resize(TOKENS.astype(np.uint16), token_count)
    np.save("shard.npy", tokens)
    original = prepare_dataset(None, "shard.npy")
    file_stat = Path("shard.npy").stat()
    tokens[token_count // 2] = 60_000
    np.save("shard.npy", tokens)
    os.utime("shard.npy", ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))
    edited = prepare_dataset(None, "shard.npy")
    assert edited.find_differences(original.get_identity()) == ["training data"]
    assert edited.max_token_id == 60_000


def test_large_shard_is_hashed_once_and_fingerprint_survives_rename(prepare_dataset, monkeypatch):
    np.save("shard.npy", np.resize(TOKENS.astype(np.uint16), 9_000_000))
    expected = prepare_dataset(None, "shard.npy").compute_digests()
    Path("shard.npy").rename("moved.npy")
    assert prepare_dataset(None, "moved.npy").compute_digests() == expected
    monkeypatch.delattr(shard_summary, "summarize_tokens")
    assert prepare_dataset(None, "moved.npy").compute_digests() == expected


def test_shard_fingerprint_matches_previous_release(config, tmp_path):
    """The expected digest was computed by commit 43bea89."""
    np.save(tmp_path / "shard.npy", (np.arange(200_000) % 251).astype(np.uint16))
    config = packtrain.check(config, datasets=[{"path": str(tmp_path / "shard.npy")}], sequence_len=64)
    assert find_run_data(config, 1, InMemoryData(), {"training data": "8ddc9bb728d2301c"})
