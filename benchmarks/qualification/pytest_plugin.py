"""Makes a pytest-xdist run resumable, and lets a hang or an illegal access cost one test.

QUALIFY_FOLDER names a folder with `request.json`. Each outcome is added to `outcomes.jsonl` there at once.
"""

import faulthandler
import json
import os
import sys
from collections.abc import Generator
from pathlib import Path

import pytest

FOLDER = Path(os.environ["QUALIFY_FOLDER"])
REQUEST = json.loads((FOLDER / "request.json").read_text())
WORKER = os.environ.get("PYTEST_XDIST_WORKER", "")
LAST_WORDS = os.open(FOLDER / f"{WORKER}.txt", os.O_WRONLY | os.O_CREAT)  # why a worker exits


def _stays_on_the_cpu(item: pytest.Item) -> bool:
    """By the fixtures of tests/conftest.py that name a device."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    devices = {*getattr(item, "fixturenames", ()), *(x for x in parameters.values() if isinstance(x, str))}
    is_for_the_cpu = item.path.name.startswith("test_cpu_") or not devices.isdisjoint({"cpu", "reference"})
    return is_for_the_cpu and devices.isdisjoint({"kernels", "fast_device"})


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    done, fixtures = set(REQUEST["done"]), set(REQUEST["without_fixtures"])
    items[:] = [
        item
        for item in items
        if item.nodeid not in done
        and fixtures.isdisjoint(getattr(item, "fixturenames", ()))
        and not _stays_on_the_cpu(item)
    ]


def _context_is_lost() -> bool:
    """After an illegal access every later CUDA call of the process fails."""
    torch = sys.modules.get("torch")
    try:
        if torch is not None and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:
        os.write(LAST_WORDS, f"{error}\n".encode())
        return True
    return False


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol() -> Generator[None, object, object]:
    """When a worker exits here, xdist fails this test by name and starts another worker."""
    faulthandler.dump_traceback_later(REQUEST["limit_s"], exit=True, file=LAST_WORDS)
    try:
        return (yield)
    finally:
        if _context_is_lost():
            os._exit(1)
        faulthandler.cancel_dump_traceback_later()


def _note(report: pytest.TestReport | pytest.CollectReport) -> None:
    if not WORKER:
        text = report.longreprtext if report.failed else ""
        if report.when == "???":  # xdist's report of a worker that died; the innermost frames come first
            text += "\n" + (FOLDER / f"{report.node.gateway.id}.txt").read_text()[:1500]
        with (FOLDER / "outcomes.jsonl").open("a") as file:
            file.write(json.dumps([report.nodeid, report.outcome, text]) + "\n")


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.when == "call" or not report.passed:
        _note(report)


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.failed:
        _note(report)
