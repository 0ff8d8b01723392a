"""python -m benchmarks [NAME ...]: each row runs in a process of its own, so that its peak memory is its own."""

import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

from benchmarks.measure import Row, matrix_rates, with_peak_memory
from benchmarks.rows import ROWS


def in_own_process(work: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def main(names: list[str]) -> None:
    if unknown := set(names) - set(ROWS):
        sys.exit(f"No benchmark is named {', '.join(unknown)}. Choose from: {', '.join(ROWS)}.")
    device, rates = in_own_process(matrix_rates)
    print(
        f"Matrix products on {device}: "
        + ", ".join(f"{rate / 1e9:,.0f} GFLOP/s in {name}" for name, rate in rates.items())
    )
    print("\n| Work | Baseline | Ours | Ratio | Share of the matrix rate | Peak memory | Note |\n" + "|---" * 7 + "|")
    for name in names or ROWS:
        row: Row = in_own_process(with_peak_memory, ROWS[name])
        print(row.as_markdown(rates), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
