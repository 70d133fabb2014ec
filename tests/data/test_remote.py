"""Tests datasets at URLs and on the hub, against a mock server on the loopback interface."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

import packtrain
from tests import processes, tiny


def encode_jsonl(*token_ids):
    return "".join(json.dumps({"input_ids": [1, token_id]}) + "\n" for token_id in token_ids).encode()


class MockHubHandler(BaseHTTPRequestHandler):
    """Implements the endpoints of the hub's API that `datasets` and `huggingface_hub` call."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        commit = next((revision for revision in self.server.commits if revision in path), list(self.server.commits)[-1])
        files = self.server.commits[commit]
        self.server.requests.append((self.command, path))
        entries = [{"type": "file", "path": name, "size": len(data), "oid": commit} for name, data in files.items()]
        name = path.rpartition("/")[2]
        if "/paths-info/" in path:
            request_body = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
            body = json.dumps([entry for entry in entries if entry["path"] in request_body]).encode()
        elif "/tree/" in path:
            body = json.dumps(entries).encode() if name in (commit, "main", "") else None
        elif path.startswith(("/api/datasets/acme/numbers", "/api/models/acme/numbers")):
            body = json.dumps(
                {"id": "acme/numbers", "sha": commit, "siblings": [{"rfilename": file_name} for file_name in files]}
            ).encode()
        else:
            body = files.get(name)
        self.send_response(404 if body is None else 200)
        self.send_header("X-Repo-Commit", commit)
        if body is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        elif "/resolve/" in path:
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        if body and self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_POST = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.files = {
            "train.jsonl": encode_jsonl(*range(2, 12)),
            "test.jsonl": encode_jsonl(50),
            "README.md": b"# Numbers",
        }
        server.commits = {"a" * 40: server.files}
        server.requests = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("path", "data_files"),
    [("/train.jsonl?signature=SECRET", None), ("/train.jsonl?SECRET", None), ("", "train.jsonl?SECRET")],
)
def test_changed_url_is_refetched_and_query_secret_is_redacted(server, config, tmp_path, capsys, path, data_files):
    config["datasets"] = [{"path": server.url + path, "data_files": data_files}]
    assert len(packtrain.preprocess(config).train) == 10
    server.files["train.jsonl"] = encode_jsonl(3, 4)
    assert packtrain.preprocess(config).train.get_source_location(1) == f"{server.url}/train.jsonl:2"
    packtrain.train(config)
    with pytest.raises(packtrain.UserError, match=r"missing\.jsonl: cannot read the file") as exc_info:
        packtrain.preprocess(config, datasets=[{"path": f"{server.url}/missing.jsonl?signature=SECRET"}])
    assert "SECRET" not in f"{exc_info.value}{capsys.readouterr()}"
    assert not [
        output_path
        for output_path in tmp_path.rglob("*")
        if output_path.is_file() and b"SECRET" in output_path.read_bytes()
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dataset", "overrides", "expected"),
    [
        ({"split": "train[20%:50%]", "revision": "main"}, {}, [4, 5, 6]),
        ({"data_files": "test.jsonl"}, {}, [50]),
        ({}, {"streaming": True, "max_steps": 4}, [2, 3, 4, 5]),
    ],
)
def test_hub_dataset_is_loaded_and_cached(server, config, tmp_path, dataset, overrides, expected):
    config |= {"datasets": [{"path": "acme/numbers", **dataset}], **overrides}
    environment = processes.ENVIRONMENT | {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "hf")}
    config_path = processes.write_config(tmp_path / "config.yml", config)
    export_path = tmp_path / "export.jsonl"
    processes.run_packtrain("preprocess", config_path, "--export", export_path, env=environment)
    assert [json.loads(line)["input_ids"][1] for line in export_path.read_text().splitlines()] == expected

    # With a prepared cache, no data file is downloaded even if HF_HOME is empty.
    server.requests.clear()
    processes.run_packtrain("preprocess", config_path, env=environment | {"HF_HOME": str(tmp_path / "empty_hf_home")})
    assert not [path for _, path in server.requests if path.endswith(".jsonl")]


@pytest.mark.slow
def test_run_pins_hub_model_revision(server, config, tmp_path):
    def push_commit(commit, directory):
        server.commits[commit] = {path.name: path.read_bytes() for path in Path(directory).iterdir()}

    environment = processes.ENVIRONMENT | {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "hf")}
    lora = {"adapter": "lora", "lora_target_linear": True, "max_steps": 2, "save_steps": 1}
    config_path = processes.write_config(tmp_path / "config.yml", config | lora | {"base_model": "acme/numbers"})
    push_commit("b" * 40, config["base_model"])
    processes.run_packtrain("train", config_path, env=environment)
    assert json.loads((tmp_path / "out/adapter_config.json").read_text())["revision"] == "b" * 40

    push_commit("c" * 40, tiny.make_model(tmp_path / "newer", initializer_range=0.1))
    shutil.rmtree(tmp_path / "out/checkpoint-2")
    (tmp_path / "out/packtrain_result.json").unlink()
    empty_cache_environment = environment | {"HF_HOME": str(tmp_path / "empty_hf_home")}
    assert "Resuming from" in processes.run_packtrain("train", config_path, env=empty_cache_environment).stderr
