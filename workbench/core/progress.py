"""Progress bars that appear only after a delay."""

import os
import sys

from tqdm import tqdm


def create_progress_bar(description: str, total: int, unit: str, *, initial: int = 0) -> tqdm:
    """Return a text progress bar. A widget bar would outlive its cell and make training depend on ipywidgets."""
    is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    # Passing disable=False would override the TQDM_DISABLE environment variable.
    options = {} if os.environ.get("RANK", "0") == "0" else {"disable": True}
    return tqdm(
        desc=description,
        total=total,
        initial=initial,
        unit=f" {unit}",
        delay=1,
        mininterval=0.5,
        file=sys.stdout if is_notebook else sys.stderr,  # JupyterLab shows stderr on a red background
        **options,
    )
