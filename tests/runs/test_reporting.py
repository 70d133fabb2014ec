"""Tests the HTML report, the model card and the push to the hub."""

import base64
import json
import os
import re
import shutil
import threading
from html.parser import HTMLParser
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

import packtrain
from tests import processes, reference, tiny

HTML_INJECTION = "<script>document.title='ran'</script><img src=x>"


class ParsedPage(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(file).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def config(config, tmp_path):
    rows = [{"prompt": f"{HTML_INJECTION} {number}", "completion": HTML_INJECTION} for number in range(6)]
    data = [{"path": tiny.write_rows(tmp_path / "<b>|rows.jsonl", rows)}]
    samples = {"val_set_size": 2, "eval_table_size": 2, "eval_max_new_tokens": 3}
    return config | samples | {"datasets": data, "sequence_len": 200, "learning_rate": 0.01}


def test_report_and_model_card_show_metrics_and_escape_data(config):
    output_directory = Path(config["output_dir"])
    output_directory.mkdir()
    (output_directory / "README.md").write_text("my notes")
    packtrain.train(config)
    page = ParsedPage(output_directory / "report.html")
    assert not {"script", "img", "b>|rows.jsonl", "link", "iframe"} & {tag for tag, _ in page.tags}
    assert not [attribute for _, attributes in page.tags for attribute in attributes if attribute in ("src", "href")]
    assert page.text.count(HTML_INJECTION) == 4 and "<b>|rows.jsonl" in page.text
    titles = [attributes["aria-label"] for tag, attributes in page.tags if tag == "svg"]
    assert {"Loss", "Learning rate", "Gradient norm", "Tokens per second", "Peak memory, GiB"} <= set(titles)

    # The y-coordinate of each point is an increasing linear function of its loss.
    points = next(attributes["points"] for tag, attributes in page.tags if tag == "polyline").split()
    heights = [-float(point.split(",")[1]) for point in points]
    losses = [line["loss"] for line in reference.read_metrics(output_directory)]
    slope = (heights[0] - heights[-1]) / (losses[0] - losses[-1])
    assert slope > 0 and heights == pytest.approx([heights[0] + slope * (loss - losses[0]) for loss in losses], abs=0.3)

    card = ModelCard.load(output_directory / "model_card.md")
    assert card.data.library_name == "transformers"
    assert f"{reference.read_metrics(output_directory, 'eval_loss')[-1]['eval_loss']:.4f}" in card.text
    assert r"\<b\>\|rows.jsonl | prompt\_completion | 6 | 6 |" in card.text and "    learning_rate: 0.01" in card.text
    assert (output_directory / "README.md").read_text() == "my notes"


def test_sample_completions_match_inference_and_do_not_affect_weights(config, tmp_path):
    output_directory = packtrain.train(config)
    reference.assert_identical_weights(
        output_directory, packtrain.train(config, eval_table_size=0, output_dir=tmp_path / "quiet")
    )
    steps = json.loads((output_directory / "samples.json").read_text())["steps"]
    assert list(steps) == ["0", "4"]
    for sample in steps["4"]:
        assert sample["expected"] == HTML_INJECTION + "<|endoftext|>"
        assert sample["answer"] == packtrain.inference(config, max_new_tokens=3).ask(sample["prompt"]).text


def test_report_compares_finished_and_unfinished_runs(config, tmp_path):
    first, second = packtrain.train(config), packtrain.train(config, weight_decay=0.25, output_dir=tmp_path / "other")
    (second / "packtrain_result.json").unlink()
    lines = (second / "metrics.jsonl").read_text().splitlines(keepends=True)
    (second / "metrics.jsonl").write_text("".join(lines[:3]) + lines[3][:20])
    text = " ".join(ParsedPage(packtrain.report(first, second)).text.split())
    assert "2 of 4, not finished" in text
    diff_section = re.search("Config differences(.*)Metrics", text)[1]
    assert "weight_decay" in diff_section and "0.25" in diff_section and "learning_rate" not in diff_section
    (second / "metrics.jsonl").unlink()
    assert "No step has been logged" in ParsedPage(packtrain.report(second)).text
    with pytest.raises(packtrain.UserError, match="no packtrain run here"):
        packtrain.report(tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
def test_report_executes_no_script_in_browser(config, tmp_path):
    report = packtrain.train(config) / "report.html"
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking", "--disable-sync"]
    flags += [
        "--disable-component-update",
        f"--user-data-dir={tmp_path}/browser",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    ]
    dom = processes.run_command(
        "chromium", *flags, *["--no-sandbox"] * (os.geteuid() == 0), "--dump-dom", report.as_uri()
    ).stdout
    assert "<title>out</title>" in dom and "&lt;script&gt;document.title" in dom


class MockHubHandler(BaseHTTPRequestHandler):
    """Implements the endpoints of the hub's API that a push calls."""

    def send_json(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        self.send_json(200, [] if "/tree/" in self.path else {"id": "me/model", "private": self.server.private})

    def do_POST(self):
        body, url = self.rfile.read(int(self.headers["Content-Length"])), f"http://{self.headers['Host']}/me/model"
        if self.server.broken:
            self.send_json(403, {"error": f"bad {self.headers['Authorization']}"})
        elif "repos/create" in self.path:
            self.server.created.append(json.loads(body))
            self.send_json(200, {"url": url})
        elif "preupload" in self.path:
            self.send_json(
                200,
                {
                    "files": [
                        file_entry | {"uploadMode": "regular", "shouldIgnore": False}
                        for file_entry in json.loads(body)["files"]
                    ]
                },
            )
        elif "commit" in self.path:
            files = (line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file")
            self.server.files |= {file_entry["path"]: base64.b64decode(file_entry["content"]) for file_entry in files}
            self.send_json(200, {"commitUrl": f"{url}/commit/abc", "commitOid": "abc"})
        else:
            self.send_json(200, {})

    def log_message(self, *args):
        pass


@pytest.mark.slow
def test_failed_push_keeps_model_and_retries_on_next_launch(config, tmp_path):
    config_path = processes.write_config(
        tmp_path / "config.yml", config | {"hub_model_id": "me/model", "adapter": "lora"}
    )
    output_directory, token = Path(config["output_dir"]), "hf_" + "s3cret" * 6
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as hub:
        hub.broken, hub.private, hub.created, hub.files = True, False, [], {}
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_TOKEN": token, "HF_HUB_DISABLE_XET": "1"}
        environment = processes.ENVIRONMENT | settings
        report = processes.run_packtrain("train", config_path, expected_status=1, env=environment).stderr
        assert "The model is safe in" in report and token not in report and "Traceback" not in report
        weights = (output_directory / "adapter_model.safetensors").read_bytes()
        hub.broken = False
        assert (
            "me/model is public"
            in processes.run_packtrain("train", config_path, expected_status=1, env=environment).stderr
        )
        assert not hub.files
        hub.private = True
        assert "is finished" in processes.run_packtrain("train", config_path, env=environment).stderr
        hub.shutdown()
    assert all(request.get("private") or request["visibility"] == "private" for request in hub.created)
    assert hub.files["adapter_model.safetensors"] == weights
    assert {"README.md", "tokenizer.json"} <= hub.files.keys()
    assert not [name for name in hub.files if re.match("checkpoint|samples|report|run", name)]
