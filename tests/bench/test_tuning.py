"""The tile tuner."""

import pytest
import torch

from fasttx.bench import tuning
from fasttx.bench.process import Failure
from fasttx.bench.rows import Setting, lengths
from fasttx_kernels.attention import tiles
from fasttx_kernels.attention.tiles import Key, Tile

pytestmark = pytest.mark.newest_only
KEY = Key("large", "half", 64, "short")
OLD = dict.fromkeys((*tuning.KERNELS, "gluon_forward"), Tile(16, 16, 1, 2))


def test_the_rig_knows_which_tiles_its_workload_runs(kernels):
    """At toy sizes every row is short enough for the backward's single pass."""
    rig = tuning.Rig(Setting(torch.device(kernels), tiny=True))
    assert [rig.runs(KEY, kernel, OLD) for kernel in tuning.KERNELS] == [True, False, False]
    assert rig.error(KEY, "forward", OLD) is None
    assert rig.runs(KEY, "forward", OLD), "a cache of launches hides the tile that is being tried"


def test_the_short_workload_runs_the_backward_tiles(kernels, monkeypatch):
    short = tuning.ROWS["short"]
    assert (sum(lengths(short.length, short.batch)) + short.outlier) // (short.batch + 1) <= 32
    monkeypatch.setitem(tuning.ROWS, "short", short._replace(batch=1, heads=1))
    rig = tuning.Rig(Setting(torch.device(kernels)))
    assert rig.runs(KEY, "query_pass", OLD)
    tuning._workload.cache_clear()


def test_the_single_pass_runs_the_tile_that_is_tried(kernels):
    rig, key = tuning.Rig(Setting(torch.device(kernels), tiny=True)), KEY._replace(rows="medium")
    assert rig.runs(key, "single_pass_64", OLD)
    assert rig.error(key, "single_pass_64", OLD | {"single_pass_64": Tile(16, 64, 4, 1, 168)}) is None


def test_every_capped_or_gluon_tile_of_the_table_is_a_candidate():
    """The tuner starts without them, so it could not choose one again that it does not offer."""
    for name, entry in tuning.read_table(tiles.TABLE).items():
        memory, precision, dim, rows = name.split()
        for kernel in entry.keys() - tuning.KERNELS:
            assert entry[kernel] in tuning.candidates(kernel, Key(memory, precision, int(dim), rows)), (name, kernel)


def test_the_gluon_single_pass_is_tried_on_long_rows(hopper, launches, monkeypatch):
    key = KEY._replace(dim=128, rows="long")
    assert not tuning.candidates("gluon_single_pass", key._replace(rows="medium"))
    (tile,) = tuning.candidates("gluon_single_pass", key)
    monkeypatch.setitem(tuning.ROWS, "long", tuning.ROWS["long"]._replace(batch=1, length=140, heads=1))
    rig, entry = tuning.Rig(Setting(torch.device(hopper))), tiles.lookup(key)
    assert rig.runs(key, "gluon_single_pass", entry)
    assert rig.error(key, "gluon_single_pass", entry | {"gluon_single_pass": tile}) is None
    assert "hopper.single_pass.backward" in launches
    tuning._workload.cache_clear()


def tune(monkeypatch, reply):
    class Scripted:
        def __init__(self, rig, environment):
            self.dead = False

        def call(self, method, key, kernel, entry, limit_s):
            assert not self.dead
            self.dead = True
            answer = reply(method, kernel, entry[kernel])
            self.dead = False
            return answer

        def close(self):
            pass

    monkeypatch.setattr(tuning, "Worker", Scripted)
    notes = []
    tuner = tuning.Tuner(tuning.Rig(Setting(torch.device("cpu"))), gluon=True, jobs=2, report=notes.append)
    return tuner.tune(KEY, OLD), notes


def test_failures_cost_one_tile_and_tiles_that_never_ran_stay(monkeypatch):
    def reply(method, kernel, tile):
        if method == "runs":
            return kernel == "forward"
        if (method, tile.warps) == ("error", 4):
            raise Failure("raised", "an illegal memory access", "")
        if (method, tile.block_q) == ("microseconds", 32):
            raise Failure("timed out", "timed out", "")
        return ("wrong" if tile.block_k == 32 else None) if method == "error" else 1000 - sum(tile)

    entry, notes = tune(monkeypatch, reply)
    assert entry == OLD | {"forward": Tile(16, 16, 2, 2)}
    assert all(any(words in note for note in notes) for words in ("illegal", "timed out", "key_pass stays"))


def test_an_entry_with_no_right_tile_is_not_saved(monkeypatch):
    with pytest.raises(RuntimeError, match="no tile of forward"):
        tune(monkeypatch, lambda method, kernel, tile: "wrong")


def test_the_table_is_written_as_it_was_read(tmp_path):
    tuning.write_table(tmp_path / "tiles.json", tuning.read_table(tiles.TABLE))
    assert (tmp_path / "tiles.json").read_text() == tiles.TABLE.read_text()
