"""Tests Hub downloads that still fail after the client's last retry."""

from unittest.mock import Mock

import pytest
from huggingface_hub.utils import httpx

import packtrain


@pytest.mark.parametrize(
    ("function", "error"),
    [
        ("huggingface_hub.snapshot_download", httpx.ReadTimeout("timed out")),
        ("huggingface_hub.snapshot_download", httpx.ProxyError("http://me:pa55word@127.0.0.1 refused")),
        ("huggingface_hub.snapshot_download", RuntimeError("CAS service error")),
        ("transformers.AutoConfig.from_pretrained", httpx.RemoteProtocolError("peer closed connection")),
    ],
)
def test_failed_download_raises_redacted_user_error(config, monkeypatch, function, error):
    monkeypatch.setattr(function, Mock(side_effect=error))
    if "snapshot" in function:
        config["base_model"] = "acme/model"
    expected = rf"base_model: cannot download {config['base_model']} \({type(error).__name__}: "
    with pytest.raises(packtrain.UserError, match=expected) as exc_info:
        packtrain.train(config)
    assert "pa55word" not in str(exc_info.value)
