"""A pytest plugin that appends each result to a file at once, for a run that may be cut short."""

import json
import os


def pytest_runtest_logreport(report):
    if "PYTEST_XDIST_WORKER" in os.environ or (report.passed and report.when != "call"):
        return  # a worker's reports also reach its controller
    result = {"test": report.nodeid, "outcome": report.outcome, "seconds": report.duration}
    with open(os.environ["FASTDP_TEST_RESULTS"], "a") as file:
        print(json.dumps(result | {"detail": report.longreprtext}), file=file)
