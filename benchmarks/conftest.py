"""Options and saving for the pytest-benchmark suite."""

from collections.abc import Callable
from pathlib import Path

import pytest
import torch

from fasttx.bench import results, runner
from fasttx.bench.results import RowResult
from fasttx.bench.rows import Row, Setting
from fasttx.errors import UsageError

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
MEASURED: dict[str, RowResult] = {}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--quick", action="store_true", help="a few rows of each kind, without the slow peers")
    parser.addoption("--save", type=Path, help="default: benchmarks/results/DEVICE_TYPE.json, or none with --quick")


def _target(config: pytest.Config) -> Path | None:
    default = None if config.getoption("quick") else Path(__file__).with_name("results") / f"{DEVICE.type}.json"
    return config.getoption("save") or default


def pytest_configure(config: pytest.Config) -> None:
    try:
        if path := _target(config):
            results.check_target(path, quick=config.getoption("quick"))
    except UsageError as error:
        raise pytest.UsageError(error) from error


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    rows = runner.select(DEVICE, metafunc.config.getoption("quick"))
    metafunc.parametrize("row", rows, ids=[row.name for row in rows])


@pytest.fixture(scope="session")
def measure(request: pytest.FixtureRequest) -> Callable[[Row], RowResult]:
    """The chosen rows share one schedule, so that on a GPU they warm up together. Each is saved as it ends."""
    path, environment = _target(request.config), results.environment(DEVICE, runner.get_enabled_paths(DEVICE))
    rows = [item.callspec.params["row"] for item in request.session.items]
    upcoming = runner.measure(
        rows, Setting(DEVICE), runner.default_schedule(DEVICE), quick=request.config.getoption("quick")
    )

    def until(row: Row) -> RowResult:
        while row.name not in MEASURED:
            result = next(upcoming)
            MEASURED[result["name"]] = result
            if path is not None:
                results.save(path, environment, [result])
        return MEASURED[row.name]

    return until


@pytest.fixture
def result(measure: Callable[[Row], RowResult], row: Row) -> RowResult:
    return measure(row)


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    for result in MEASURED.values():
        terminalreporter.write_line(results.summary(result))
