import errno
import os
import stat

import pytest

from sapper import InputError
from sapper._files import replacing, write_text

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def replace_with(folder, **files):
    with replacing(folder, ["a", "b", "c"]) as new:
        for name, text in files.items():
            (new / name).write_text(text)


def full_disk(*_):
    raise OSError(errno.ENOSPC, "full")


@posix
def test_a_new_file_gets_the_usual_permissions_and_an_old_one_keeps_its_own(tmp_path):
    (tmp_path / "plain").write_text("")
    assert write_text(tmp_path / "new", "é").stat().st_mode == (tmp_path / "plain").stat().st_mode
    (tmp_path / "new").chmod(0o600)
    assert stat.S_IMODE(write_text(tmp_path / "new", "ü").stat().st_mode) == 0o600
    assert (tmp_path / "new").read_bytes() == "ü".encode()


@posix
def test_links_are_followed_and_pipes_are_not_replaced(tmp_path):
    (tmp_path / "link").symlink_to("real")
    write_text(tmp_path / "link", "text")
    assert (tmp_path / "real").read_text() == "text"
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="not a file"):
        write_text(tmp_path / "pipe", "text")
    assert (tmp_path / "pipe").is_fifo()


def test_bad_paths_are_named(tmp_path):
    (tmp_path / "file").write_text("kept")
    for path in (tmp_path / "absent" / "x", tmp_path / "file" / "x", "", None):
        with pytest.raises(InputError, match=r"x: cannot be written|path: expected"):
            write_text(path, "text")
    with pytest.raises(InputError, match="not a folder"):
        replace_with(tmp_path / "file", a="1")
    assert contents(tmp_path) == {"file": "kept"}


def test_a_full_disk_keeps_the_earlier_file(tmp_path, monkeypatch):
    write_text(tmp_path / "a", "old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(InputError, match="No space left"):
        write_text(tmp_path / "a", "new")
    assert contents(tmp_path) == {"a": "old"}


def test_a_set_replaces_the_earlier_set_and_nothing_else(tmp_path):
    folder = tmp_path / "deep" / "out"
    replace_with(folder, a="1", c="1")
    (folder / "mine").write_text("kept")
    replace_with(folder, b="2", c="2")
    assert contents(folder) == {"b": "2", "c": "2", "mine": "kept"}


@pytest.mark.parametrize("failing", range(5))
def test_a_failure_at_any_move_restores_the_earlier_set(tmp_path, monkeypatch, failing):
    replace_with(tmp_path, a="1", c="1")
    calls, real = iter(range(99)), os.replace
    monkeypatch.setattr(os, "replace", lambda *paths: (full_disk if next(calls) == failing else real)(*paths))
    with pytest.raises(InputError):
        replace_with(tmp_path, a="2", b="2", c="2")
    assert contents(tmp_path) == {"a": "1", "c": "1"}
