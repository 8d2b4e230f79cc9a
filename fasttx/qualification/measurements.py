"""What a child process measures: one workload's correctness with a set of paths on, or its time with two sets."""

import statistics

from fasttx.bench.rows import Row, Setting
from fasttx.bench.trial import Trial
from fasttx_kernels import switches

BITWISE_REPEATS = 8
TIMING_ROUNDS = 9


class Measurer:
    """The target of a `Worker`. Each method sets the paths, so one process serves any of them."""

    def __init__(self, setting: Setting) -> None:
        self.setting = setting

    def import_modules(self) -> None:
        """Do nothing: a worker's first call includes its imports, which must not count towards a check's timeout."""

    def find_error(self, row: Row, paths: frozenset[str], required_paths: frozenset[str]) -> str | None:
        """Run `row` with `paths` on. Return None if it is correct, repeatable and used all of `required_paths`."""
        switches.override = paths
        switches.used_paths.clear()
        trial = Trial(row, "fasttx", self.setting)
        trial.warm_up(check=False)
        if error := trial.check_and_release(BITWISE_REPEATS):
            return error
        if unused_paths := required_paths - switches.used_paths:
            return f"the call fell back and did not use {', '.join(sorted(unused_paths))}"
        return None

    def measure_times(self, row: Row, path_sets: tuple[frozenset[str], ...]) -> list[float]:
        """Return the median microseconds of a call under each of `path_sets`, from alternating rounds."""
        trials = {paths: Trial(row, "fasttx", self.setting) for paths in path_sets}
        samples: dict[frozenset[str], list[float]] = {paths: [] for paths in path_sets}
        for paths, trial in trials.items():
            switches.override = paths
            trial.warm_up(check=False)
        for _ in range(TIMING_ROUNDS):
            for paths, trial in trials.items():
                switches.override = paths
                samples[paths].append(trial.sample())
        for trial in trials.values():
            trial.release()
        return [statistics.median(samples[paths]) for paths in path_sets]
