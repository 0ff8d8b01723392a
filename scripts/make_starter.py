"""Remake the starter and its rejector, on a CPU or a GPU: python -m scripts.make_starter [RUN_DIRECTORY [STEPS]].

Repeat the command to resume it.
"""

import sys
from pathlib import Path

import workbench as wb
from workbench.models.serialization import get_starter_path

REJECTOR_SUBJECT_COUNT, REJECTOR_SEED = 400, 102


def main(run_directory: str = "runs/starter", steps: str | None = None) -> None:
    settings = {"steps": int(steps)} if steps else {}
    run = wb.train(wb.data.Population(), "vpnet-small", recipe="starter", out=run_directory, **settings)
    if run.state != "finished":
        sys.exit(f"Stopped at step {run.step:,}. Repeat the command to continue.")
    run.model.save(get_starter_path(), overwrite=True)
    walks = wb.data.synthetic_walks(REJECTOR_SUBJECT_COUNT, scene="varied", seed=REJECTOR_SEED)
    rejector = wb.openset.fit(wb.embed("starter", walks))
    wb.save(rejector, Path(wb.openset.__file__).with_name("starter.safetensors"), overwrite=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
