"""Nothing of the user's is replaced or deleted."""

import hashlib
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jaxrl_transfer import Agent, UserError
from jaxrl_transfer.core import files, storage
from jaxrl_transfer.offline import save_log

STORED = Path(__file__).parent / "stored"


def save_agent(path, number):
    Agent("ucbvi", horizon=2, states=2, actions=2, seed=number).save(path)


def save_rows(path, number):
    save_log(pd.DataFrame({"state": [number], "action": 0, "reward": 1, "next_state": 0}), path)


def write_result(path, number):
    files.write(path.parent, {path.name: b"result %d" % number})


every_writer = pytest.mark.parametrize("save", [save_agent, save_rows, write_result])


@every_writer
def test_only_our_own_unedited_file_is_replaced(save, tmp_path):
    (path := tmp_path / "a.csv").touch()
    save(path, 1)
    first = path.read_bytes()
    save(path, 2)
    assert path.read_bytes() != first
    for theirs in (b"state,action\n", first[:-1] + bytes([first[-1] ^ 1])):
        path.write_bytes(theirs)
        with pytest.raises(UserError, match=r"a\.csv exists"):
            save(path, 3)
        assert path.read_bytes() == theirs


@every_writer
def test_a_mode_is_kept_and_a_link_followed(save, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    link, real = tmp_path / "link.csv", tmp_path / "elsewhere/real.csv"
    save(link, 1)
    link.rename(real)
    link.symlink_to(real)
    real.chmod(0o640)
    for number, path in enumerate((link, real, link), 2):
        before = real.read_bytes()
        save(path, number)
        assert link.is_symlink() and real.read_bytes() != before
        assert real.stat().st_mode & 0o777 == 0o640


@every_writer
@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda path: path.symlink_to(path)])
def test_what_is_not_a_file_is_refused(save, make, tmp_path):
    make(tmp_path / "a.csv")
    with pytest.raises(UserError, match=r"a\.csv"):
        save(tmp_path / "a.csv", 1)


@pytest.mark.parametrize("version", ["format-1", "format-2"])
def test_an_earlier_releases_agent_is_ours(version, tmp_path):
    path = shutil.copy(STORED / version / "psrl.safetensors", tmp_path)
    save_agent(path, 7)
    assert Agent.load(path).seed == 7 and len(list(tmp_path.iterdir())) == 1


def test_an_agent_replaces_neither_a_run_nor_a_newer_agent(tmp_path, monkeypatch):
    storage.save(tmp_path / "run", {"x": np.ones(2)}, {})
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT_VERSION", 9)
        save_agent(tmp_path / "newer", 1)
    for name, message in (("run", "exists"), ("newer", "has format 9")):
        with pytest.raises(UserError, match=message):
            save_agent(tmp_path / name, 2)


def test_an_earlier_releases_record_is_read(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(name)
    hashes = (hashlib.sha256(x).hexdigest() for x in (b"a", b"b"))
    (tmp_path / ".jaxrl-transfer-files").write_text("\n".join(hashes))
    files.write(tmp_path, {"a": b"new"})
    files.check(tmp_path, ["a", "b"])


def test_nothing_is_written_if_one_file_is_in_the_way(tmp_path):
    (tmp_path / "b").write_text("mine")
    with pytest.raises(UserError, match="b exists"):
        files.write(tmp_path, {"a": b"1", "b": b"2"})
    for folder, message in ((tmp_path, "b exists"), (tmp_path / "b", "Not a directory")):
        with pytest.raises(UserError, match=message):
            files.check(folder, ["a", "b"])
    assert [path.name for path in tmp_path.iterdir()] == ["b"]
    files.write(tmp_path, {"b": b"mine"})  # the same content loses nothing


def test_ours_goes_beside_each_edit_until_the_name_is_free(tmp_path):
    for number, name in enumerate(("a.tex", "a.new.tex")):
        assert files.write_beside(tmp_path, "a.tex", b"%d" % number) == tmp_path / name
        (tmp_path / name).write_text("mine")
    assert files.write_beside(tmp_path, "a.tex", b"2").name == "a.new2.tex"
    (tmp_path / "a.tex").unlink()
    files.write_beside(tmp_path, "a.tex", b"3")
    found = {path.name: path.read_text() for path in tmp_path.glob("a.*")}
    assert found == {"a.tex": "3", "a.new.tex": "mine"}


def test_a_write_that_fails_leaves_the_old_file_and_no_other(tmp_path):
    files.replace(tmp_path / "a", b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(UserError, match="File too large"):
            files.replace(tmp_path / "a", bytes(200))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_partial_file_is_cleared_once_its_writer_is_dead(tmp_path):
    code = """
from pathlib import Path
from jaxrl_transfer.core import files
Path.replace = lambda *_: (print(flush=True), input())
files.replace(Path("a"), b"half")
"""
    (tmp_path / ".mine.partial").touch()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, **pipes) as writer:
        writer.stdout.readline()
        files.replace(tmp_path / "b", b"")
        assert len(list(tmp_path.glob("*.partial"))) == 2
        writer.send_signal(signal.SIGKILL)
    files.replace(tmp_path / "b", b"")
    assert {path.name for path in tmp_path.iterdir()} == {".mine.partial", "b"}
