"""A file's name cannot send commands to a terminal, and can still be recognised."""

import logging
import pickle
import traceback

import pytest

import jaxshard as js
from jaxshard._common.progress import progress
from support import write_parquet, write_tar

NAME = "é\x1b]0;title\x07\x9b2J\r\u202e"
SHOWN = r"é\x1b]0;title\x07\x9b2J\r\u202e"


def assert_spelt_out(text):
    assert SHOWN in text
    assert "\x1b]" not in text


def test_errors(tmp_path):
    (tmp_path / f"{NAME}.tar").write_bytes(b"x" * 999)
    with pytest.raises(js.Error) as caught:
        js.open(tmp_path)
    assert_spelt_out("".join(traceback.format_exception(caught.value)))
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_an_error_keeps_its_lines():
    assert str(js.Error("one\ntwo")) == "one\ntwo"


def test_warnings(tmp_path):
    path = write_tar(tmp_path / f"{NAME}.tar", [("0.cls", b"0")])
    with pytest.warns(UserWarning, match="more than once") as caught:
        js.open([path, path])
    assert_spelt_out(str(caught[0].message))


def test_the_log(tmp_path, caplog):
    write_parquet(tmp_path, [2])
    (tmp_path / f"{NAME}%s\n.parquet").touch()
    js.open(tmp_path)
    (message,) = caplog.messages
    assert_spelt_out(message)
    assert r"%s\n.parquet" in message


def test_progress_bars(monkeypatch, capsys, caplog):
    for name, value in {"FORCE_COLOR": "1", "TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "200"}.items():
        monkeypatch.setenv(name, value)
    with caplog.at_level(logging.INFO, "jaxshard"), progress(f"Writing {NAME}", 1) as advance:
        advance(1)
    assert_spelt_out(capsys.readouterr().err)
    assert_spelt_out("".join(caplog.messages))
