import pytest

import packtrain
from tests import tiny


@pytest.fixture
def prepare_dataset(tmp_path, tiny_llama, monkeypatch):
    """Return a function that writes `content` (rows, text or bytes) to the file `name` and prepares that dataset."""
    monkeypatch.chdir(tmp_path)

    def prepare_dataset(content, name="rows.jsonl", dataset=(), **overrides):
        if isinstance(content, list):
            tiny.write_rows(tmp_path / name, content)
        elif content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        config = {"base_model": tiny_llama, "datasets": [{"path": name, **dict(dataset)}], "sequence_len": 4096}
        return packtrain.preprocess(config | overrides)

    return prepare_dataset
