"""Which GPU paths are on: FASTTX_PATHS, the record of `fasttx qualify`, and the built-in defaults."""

import json

import pytest
import torch
from fake_gpu import fake_gpus  # noqa: F401

from fasttx.device_notes import get_gpu_notes
from fasttx_kernels import qualification_record, switches
from fasttx_kernels.qualification_record import PathStatus, encode_record, get_record_key, get_record_path

pytestmark = pytest.mark.usefixtures("fake_gpus")
STATUSES = {"graphs": PathStatus(True, "correct and not slower"), "gluon": PathStatus(False, "failed on a row")}


@pytest.fixture
def machine(request):
    return request.getfixturevalue("fake_gpus")


@pytest.fixture
def record_path(machine):
    path = get_record_path(key := get_record_key(0))
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps(encode_record(key, STATUSES) | {"date": "2027-01-08"}))
    return path


def test_parse_override():
    assert switches.parse_override(None) is switches.parse_override("") is None
    assert switches.parse_override("none") == set() and switches.parse_override("all") == set(switches.PATHS)
    assert switches.parse_override("graphs, cuda") == {"graphs", "cuda"}
    with pytest.raises(ValueError, match="grpahs"):
        switches.parse_override("grpahs")


def test_built_in_defaults_go_by_architecture():
    switches.DEFAULT_PATHS[90] = frozenset({"gluon"})
    assert [switches.get_enabled_paths(index) for index in (0, 1, -1)] == [{"gluon"}, set(), set()]
    assert get_gpu_notes(0)[0].startswith("GPU paths on (gluon): the default on sm90")
    assert get_gpu_notes(1) == [
        "GPU paths off (graphs, cuda, gluon, matmul, fp32): "
        "not yet tested with this GPU, driver and these versions; run `fasttx qualify`"
    ]


def test_record_replaces_the_defaults_of_its_gpu_only(record_path):
    switches.DEFAULT_PATHS.update({90: frozenset({"gluon"}), 80: frozenset({"cuda"})})
    assert [switches.get_enabled_paths(index) for index in (0, 1)] == [{"graphs"}, {"cuda"}]
    notes = get_gpu_notes(0)
    assert notes[0] == "GPU paths on (graphs): correct and not slower (`fasttx qualify`, 2027-01-08)"
    assert "GPU paths off (gluon): failed on a row (`fasttx qualify`, 2027-01-08)" in notes


@pytest.mark.parametrize(("text", "expected"), [("none", set()), ("gluon", {"gluon"})])
def test_override_takes_precedence_over_the_record(record_path, text, expected):
    switches.override = switches.parse_override(text)
    assert switches.get_enabled_paths(0) == expected
    assert all(note.endswith("set by FASTTX_PATHS") for note in get_gpu_notes(0))


@pytest.mark.parametrize("changed", ["gpu", "driver", "fasttx", "kernels", "torch", "triton"])
def test_stale_record_is_ignored(machine, record_path, monkeypatch, changed):
    assert switches.get_enabled_paths(0) == {"graphs"}
    machine.restart()
    match changed:
        case "gpu":
            machine.names[0] = "H200"
        case "driver":
            machine.driver = "590.1"
        case "fasttx":
            monkeypatch.setattr(qualification_record, "_get_fasttx_version", lambda: "99")
        case "kernels":
            monkeypatch.setattr(qualification_record, "_compute_kernel_digest", lambda: "rebuilt")
        case _:
            monkeypatch.setattr(f"{changed}.__version__", "99")
    assert switches.get_enabled_paths(0) == set()
    record_path.rename(get_record_path(get_record_key(0)))  # as when a user copies a record from another machine
    machine.restart()
    assert switches.get_enabled_paths(0) == set() and "run `fasttx qualify`" in get_gpu_notes(0)[0]


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda text: "",
        lambda text: text[: len(text) // 2],
        lambda text: "\0" * len(text),
        lambda text: "[" * 100_000,
        lambda text: "[]",
        lambda text: "null",
        lambda text: text.replace('"format": 1', '"format": 2'),
        lambda text: text.replace("false", '"false"'),
        lambda text: text.replace('"reason"', '"cause"'),
        lambda text: json.dumps(json.loads(text) | {"paths": ["graphs"]}),
    ],
)
def test_corrupt_record_gives_the_built_in_defaults(record_path, corrupt):
    switches.DEFAULT_PATHS[90] = frozenset({"cuda"})
    record_path.write_text(corrupt(record_path.read_text()))
    assert switches.get_enabled_paths(0) == {"cuda"}


def test_unreadable_record_gives_the_built_in_defaults(record_path):
    record_path.unlink()
    record_path.mkdir()
    assert switches.get_enabled_paths(0) == set()


def test_unknown_path_in_a_record_is_ignored(record_path):
    record_path.write_text(record_path.read_text().replace('"graphs"', '"removed"'))
    assert switches.get_enabled_paths(0) == set() and "removed" not in switches.get_path_statuses(0)


def test_cpu_tensor_gets_no_path(record_path):
    assert not switches.is_enabled("graphs", torch.empty(0))
