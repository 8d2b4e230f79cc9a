"""Which paths are correct, alone and together, and which of them are not slower."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from fasttx.qualification.pool import Check
from fasttx.qualification.workloads import Workload

# Time with a path on, over time with it off. The margins are for noise.
MAX_MEAN_TIME_RATIO, MAX_TIME_RATIO = 1.02, 1.10

type CheckRunner = Callable[[Sequence[Check]], Mapping[Check, str | None]]  # returns the error of each check, or None


class Selection(NamedTuple):
    paths: frozenset[str]
    rejected: dict[str, str]  # the reason for each candidate that is not in `paths`


def list_checks(workloads: Sequence[Workload], paths: Iterable[str]) -> list[Check]:
    """Return a check with all of `paths` on for each workload that uses one. With no path, return every workload's."""
    enabled = frozenset(paths)
    return [
        Check(enabled, x.row, enabled & x.required_paths) for x in workloads if not enabled or enabled & x.checked_paths
    ]


def _get_first_error(checks: Sequence[Check], errors: Mapping[Check, str | None]) -> str | None:
    return next((f"{check.row.name}: {errors[check]}" for check in checks if errors[check] is not None), None)


def select_compatible_paths(workloads: Sequence[Workload], paths: frozenset[str], run_checks: CheckRunner) -> Selection:
    """Keep `paths`, which pass alone, if they pass together.

    Otherwise keep the first set that passes without one of them, and failing that only the first path.
    """
    if len(paths) < 2:
        return Selection(paths, {})
    checks = list_checks(workloads, paths)
    if (error := _get_first_error(checks, run_checks(checks))) is None:
        return Selection(paths, {})
    selected_paths = frozenset({min(paths)})
    for subset in (paths - {path} for path in sorted(paths, reverse=True)):
        checks = list_checks(workloads, subset)
        if _get_first_error(checks, run_checks(checks)) is None:
            selected_paths = subset
            break
    return Selection(
        selected_paths,
        dict.fromkeys(paths - selected_paths, f"passed alone, but failed with the other paths on {error}"),
    )


def select_correct_paths(
    workloads: Sequence[Workload], candidates: Sequence[str], run_checks: CheckRunner
) -> Selection:
    """Check every workload with no path, then each of `candidates` alone, then those that passed together."""
    checks_by_path = {path: list_checks(workloads, [path]) for path in candidates}
    errors = run_checks([*list_checks(workloads, ()), *(x for checks in checks_by_path.values() for x in checks)])
    rejected = {
        path: f"failed on {error}"
        for path, checks in checks_by_path.items()
        if (error := _get_first_error(checks, errors)) is not None
    }
    combined = select_compatible_paths(workloads, frozenset(candidates).difference(rejected), run_checks)
    return Selection(combined.paths, rejected | combined.rejected)


def find_slowdown(time_ratios: Mapping[str, float]) -> str | None:
    """Return why a path is too slow, or None. `time_ratios` has its time on over its time off, by workload."""
    name, worst_ratio = max(time_ratios.items(), key=lambda item: item[1])
    if worst_ratio > MAX_TIME_RATIO or statistics.geometric_mean(time_ratios.values()) > MAX_MEAN_TIME_RATIO:
        return f"correct, but {worst_ratio - 1:.0%} slower on {name}"
    return None
