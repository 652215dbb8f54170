"""However a record is damaged, the diagnosis and the report give a result or a clear error."""

import copy
import json
import warnings

import pytest

from fastdp.cli import main
from fastdp.monitor import charts, diagnosis, report, schema
from fastdp.monitor.run import runs_in
from tests.monitor.test_diagnosis import VERSION_1

WRONG_VALUES = [
    ...,
    None,
    "x",
    -1,
    0,
    10**400,
    1e308,
    float("nan"),
    True,
    [],
    [None],
    {},
    {"x": []},
]
GPU = {"index": 0, "name": "H100", "memory_bytes": 80 << 30, "capability": "9.0"}


def paths_in(value):
    items = value.items() if isinstance(value, dict) else enumerate(value[:1])
    for key, item in items:
        yield (key,)
        if isinstance(item, dict | list):
            yield from ((key, *path) for path in paths_in(item))


def damaged(record, path, value):
    """`...` removes the key."""
    parent = record = copy.deepcopy(record)
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    if value is ...:
        del parent[path[-1]]
    return record


def test_whatever_passes_the_check_can_be_diagnosed_and_reported(monkeypatch):
    for chart in ("lines", "bars"):  # they take only numbers, and are slow
        monkeypatch.setattr(charts, chart, lambda *_, **__: "")
    records = [json.loads(line) for line in VERSION_1.read_text().splitlines()]
    assert all(map(schema.is_valid, records))
    for record in records:
        record.pop("norms", None)
        if record["kind"] == "start":
            record["environment"]["gpus"] = [GPU]
        if record["kind"] == "interval":
            record["gpu"] = {"utilization": 0.5, "power_watts": 9.0, "launch_bound_seconds": 0.0}
    # The last record of each kind on each rank.
    chosen = {(record["kind"], record["rank"]): index for index, record in enumerate(records)}
    refused = 0
    for index in chosen.values():
        for path in paths_in(records[index]):
            for value in WRONG_VALUES:
                record = damaged(records[index], path, value)
                kept = [record] if schema.is_valid(record) else []
                refused += not kept
                if runs := runs_in([*records[:index], *kept, *records[index + 1 :]]):
                    json.dumps(diagnosis.diagnose(runs[-1]), allow_nan=False)
                    assert "the bottleneck is" in report.page({"run": runs})
    assert refused > 1000


@pytest.mark.parametrize("command", ["diagnose", "report"])
def test_a_damaged_start_record_is_named(tmp_path, capsys, monkeypatch, command):
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    file = tmp_path / "stats.jsonl"
    file.write_text(VERSION_1.read_text().replace('"shape"', '"shApe"', 1))
    with pytest.warns(UserWarning, match="1 damaged line"):
        assert main([command, str(tmp_path)]) == 0
    file.write_text(VERSION_1.read_text().replace('"shape"', '"shApe"'))
    with pytest.warns(UserWarning, match="2 damaged lines"):
        assert main([command, str(tmp_path)]) == 1
    assert "start record is missing or damaged" in capsys.readouterr().err
