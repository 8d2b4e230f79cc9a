"""The tuner of the fp32 product's tiles."""

import pytest
import torch

from fasttx.bench import product_tuning, tuning
from fasttx.bench.product_tuning import ProductRig, ProductTuner
from fasttx.bench.rows import Setting
from fasttx_kernels import launch, matmul_fp32
from fasttx_kernels.matmul_fp32 import KERNEL, Tile

pytestmark = pytest.mark.newest_only
KEY = "fp32 product large"


def test_every_entry_has_a_problem_and_is_a_candidate(tmp_path):
    table = tuning.read_table(matmul_fp32.TABLE)
    assert table.keys() == product_tuning.PROBLEMS.keys()
    assert all(entry[KERNEL] in product_tuning.candidates(launch.SIMULATED.shared_memory) for entry in table.values())
    tuning.write_table(tmp_path / "table.json", table)
    assert (tmp_path / "table.json").read_text() == matmul_fp32.TABLE.read_text()


def test_the_rig_runs_the_tile_that_is_tried_and_checks_it(kernels, monkeypatch):
    rig, entry = ProductRig(Setting(torch.device(kernels), tiny=True)), {KERNEL: Tile(64, 64, 16, 4, 3)}
    with launch.watched() as launches:
        assert rig.error(KEY, KERNEL, entry) is None
    assert launches[-1][1][-1] == (64, 64, 16) and launches[-1][0].options == {"num_warps": 4, "num_stages": 3}
    product = matmul_fp32.product
    monkeypatch.setattr(matmul_fp32, "product", lambda x, *args: product(x.half().float(), *args))
    assert "allowed" in rig.error(KEY, KERNEL, entry)


def test_the_fastest_right_tile_wins(monkeypatch):
    def call(self, method, key, kernel, entry):
        tile = entry[kernel]
        return ("wrong" if tile.depth > most_depth else None) if method == "error" else 1000 - sum(tile)

    monkeypatch.setattr(tuning.Tuner, "_call", call)
    tuner = ProductTuner(ProductRig(Setting(torch.device("cpu"))), gluon=False, jobs=2, report=lambda line: None)
    old, most_depth = tuning.read_table(matmul_fp32.TABLE)[KEY], 16
    assert tuner.tune(KEY, old) == {KERNEL: Tile(256, 64, 16, 8, 4)}
    most_depth = 0
    with pytest.raises(RuntimeError, match="no tile"):
        tuner.tune(KEY, old)
