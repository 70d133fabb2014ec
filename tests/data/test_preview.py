"""Tests the preview of prepared examples on a terminal and in a notebook."""

from html.parser import HTMLParser
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests import processes, reference, tiny

UNSAFE_TEXT = "<script>alert(1)</script>\x1b[2J"


def test_html_preview_escapes_data(prepare_dataset):
    html = prepare_dataset([{"prompt": UNSAFE_TEXT, "completion": "<b>é</b>", "<i>": 1}], "<img>.jsonl")._repr_html_()
    tags = set()
    texts = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.add(tag)
    parser.handle_data = texts.append
    parser.feed(html)
    assert not tags & {"script", "b", "i", "img"}
    assert {"<script>alert(1)</script>\\x1b[2J", "<b>é</b><|endoftext|>", "<img>.jsonl:1"} <= set(texts)


@pytest.mark.slow
def test_debug_marks_trained_tokens(config, tmp_path):
    tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": UNSAFE_TEXT, "completion": "yes"}])
    result = processes.run_packtrain("preprocess", processes.write_config(tmp_path / "config.yml", config), "--debug")
    assert "</script>\\x1b[2J«yes<|endoftext|>»" in result.stdout
    assert "17-32          1 #" in result.stderr


@pytest.mark.slow
def test_example_notebook_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(processes.BIN_DIRECTORY), prepend=":")
    notebook = nbformat.read(Path(__file__).parents[2] / "examples/preprocess.ipynb", as_version=4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    cell_outputs = [
        output["data"]
        for cell in notebook.cells
        for output in cell.get("outputs", ())
        if output["output_type"] == "execute_result"
    ]
    assert "<mark" in cell_outputs[0]["text/html"]
    assert "num_rows: 10" in cell_outputs[1]["text/plain"]
    losses = [line["eval_loss"] for line in reference.read_metrics(tmp_path / "outputs/capitals", "eval_loss")]
    assert losses[-1] < losses[0]
