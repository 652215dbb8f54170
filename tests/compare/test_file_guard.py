"""What a compared script does to files: those that were there stay, and its checkpoints go."""

import pytest

from fastdp.compare.folder import RunFolder
from fastdp.dropin import settings
from tests.programs import ROOT, python

# None of these imports torch, so each starts at once.
PRELUDE = """
import os, pathlib, shutil
def write(path, mode="w"):
    with open(path, mode) as file:
        file.write("new")
def is_new(path):
    assert pathlib.Path(path).read_text() == "new"
"""
WAYS = {
    "open": "write('out/real'); is_new('out/real')",
    "pathlib": "pathlib.Path('out/real').write_text('new'); is_new('out/real')",
    "os.open": "os.write(os.open('out/real', os.O_WRONLY | os.O_TRUNC), b'new'); is_new('latest')",
    "through a link": "write('latest'); is_new('out/real')",
    "truncate": "os.truncate('out/real', 0)",
    "replace": "write('out/tmp'); os.replace('out/tmp', 'out/real'); is_new('out/real')",
    "copy": "write('tmp'); shutil.copy('tmp', 'out/real'); is_new('out/real')",
    "rotate": "os.rename('out/real', 'out/old'); write('out/real', 'x'); is_new('out/real')",
    "relink": "write('a'); os.remove('out/real'); os.link('a', 'out/real'); is_new('latest')",
    "a second name": "os.link('out/real', 'other'); write('other')",
    "move a link": "write('a'); os.unlink('latest'); os.symlink('a', 'latest')",
    "start afresh": "shutil.rmtree('out'); os.mkdir('out'); write('out/real'); is_new('out/real')",
    "a new folder": "os.makedirs('tmp/a'); write('tmp/a/b'); os.rename('tmp', 'out/checkpoint')",
}


def contents(folder):
    return {
        str(path.relative_to(folder)): path.readlink()
        if path.is_symlink()
        else path.is_file() and path.read_bytes()
        for path in folder.rglob("*")
    }


@pytest.fixture
def guarded(tmp_path, monkeypatch):
    (work := tmp_path / "work").mkdir()
    (work / "out").mkdir()
    (work / "out" / "real").write_text("real")
    (work / "latest").symlink_to("out/real")
    monkeypatch.chdir(work)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    folder = RunFolder(tmp_path / "scratch" / "0")

    def run(source, is_training=True):
        variables = settings.startup_variables() | {settings.COMPARE: str(folder.path)}
        with folder.opened(steps=4):
            folder.note_progress(0, int(is_training))
            return python("-c", PRELUDE + source, check=False, **variables)

    return work, folder, run


@pytest.mark.parametrize("way", WAYS)
def test_the_folder_is_as_it_was(guarded, way):
    work, _, run = guarded
    before = contents(work)
    result = run(WAYS[way])
    assert result.returncode == 0, result.stderr
    assert contents(work) == before


def test_a_folder_that_was_there_cannot_be_moved(guarded):
    work, _, run = guarded
    before = contents(work)
    assert "does not let a script move the folder" in run("shutil.move('out', 'old')").stderr
    assert contents(work) == before


def test_what_is_made_before_the_first_step_stays_and_is_named(guarded):
    work, folder, run = guarded
    run("os.mkdir('data'); write('data/download'); write('out/real', 'a')", is_training=False)
    assert folder.left_behind() == [work / "data"]
    assert (work / "data" / "download").exists()
    assert (work / "out" / "real").read_text() == "realnew"


def test_a_new_folder_stays_if_another_program_has_put_a_file_in_it(guarded):
    work, _, run = guarded
    run("os.mkdir('new'); write('new/ours'); os.system('mv out/real new')")
    assert contents(work / "new") == {"real": b"real"}
