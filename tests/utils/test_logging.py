"""Tests the plain-text tables that commands print."""

from packtrain.utils.logging import format_key_values, format_table


def test_table_aligns_text_left_and_numbers_right():
    rows = [{"set": "日本語", "loss": 1.5, "tokens": 12345}, {"set": "a", "loss": 123.45678}]
    assert format_table(rows).split("\n") == ["set       loss  tokens", "日本語  1.5000  12,345", "a        123.5"]


def test_cells_are_not_styled_parsed_or_wrapped(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "20")
    text = "[bold]a[/bold] [/] :smile: " + "word " * 100 + "end"
    assert format_key_values({"[red]": text, "b": "\x1b[2J"}) == f"[red]  {text}\nb      \\x1b[2J"
