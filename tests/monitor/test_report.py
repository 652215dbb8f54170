"""`fastdp report`: what is on the page, and that names stay text."""

import os
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pytest

import fastdp
from fastdp.cli import main
from fastdp.monitor import records, report
from fastdp.monitor.run import runs_in
from tests.monitor import loops
from tests.monitor.test_diagnosis import VERSION_1

ODD = "_<img src=x> $\\frac$ & 日本"


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    root = tmp_path_factory.mktemp("report")
    model, optimizer = loops.fused(type(ODD, (loops.Model,), {})())
    with fastdp.Monitor(model, root / ODD, config={ODD: ODD}) as watching:
        for loss in (1.0, float("inf"), float("nan")):
            loops.step(model, optimizer)
            watching.log(loss=loss)
            with watching.phase("test"):
                watching.log(**{ODD: 1})
    (root / "old").mkdir()
    shutil.copy(VERSION_1, root / "old" / "stats.jsonl")
    assert main(["report", str(root / "old"), str(root / ODD), "-o", str(root / "a.html")]) == 0
    return root / "a.html"


def check(markup):
    found = Page(markup)
    order = ["old: the bottleneck is straggler", "Loss", "Test: accuracy", f"Test: {ODD}"]
    order += ["Learning rate", "Samples per second", "Time per rank", "old: rank 1", "Environment"]
    places = [found.text.index(words) for words in order]
    assert places == sorted(places)
    assert f"{ODD}: rank 0" in found.text and f"{ODD}, 4,736 parameters" in found.text
    assert found.tags.count("svg") >= 6 and not {"img", "script", "link"} & set(found.tags)
    assert all(link.startswith("#") for link in found.links)


def test_the_page_is_whole_and_names_stay_text(page):
    check(page.read_text())


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_reads_it_the_same_way(page, tmp_path):
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking "
    flags += "disable-component-update disable-sync dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}"]
    check(
        subprocess.run([*command, page.as_uri()], capture_output=True, timeout=120).stdout.decode()
    )


def test_a_resumed_run_replaces_the_steps_that_it_repeats(tmp_path):
    for first, steps, loss in ((0, 4, 1), (2, 3, 5)):
        model, optimizer = loops.fused()
        with fastdp.Monitor(model, tmp_path, first_step=first) as watching:
            for _ in range(steps):
                loops.step(model, optimizer)
                watching.log(loss=loss)
    runs = runs_in(records.read(tmp_path))
    curve = report._curve(runs, "intervals", lambda record: record["scalars"]["loss"], False)
    assert curve == ([1, 2, 3, 4, 5], [1, 1, 5, 5, 5])


def test_where_the_page_goes(tmp_path, capsys):
    shutil.copy(VERSION_1, tmp_path / "stats.jsonl")
    assert main(["report", str(tmp_path)]) == 0
    assert capsys.readouterr().out == f"{tmp_path / 'report.html'}\n"
    assert main(["report", str(tmp_path), "-o", str(tmp_path / "stats.jsonl")]) == 1
    assert (tmp_path / "stats.jsonl").read_bytes() == VERSION_1.read_bytes()


def test_without_matplotlib(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "fastdp.monitor.report", None)
    assert main(["report", str(VERSION_1)]) == 1
    assert "pip install matplotlib" in capsys.readouterr().err
