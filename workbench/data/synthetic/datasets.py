"""Synthetic data sets in stores: the built-in demo, and populations of any size."""

from functools import partial

from natsort import natsorted

from workbench.core.files import get_cache_directory
from workbench.core.validation import validate_choice, validate_integer
from workbench.data.records import Clip, Packed, Prepared, pack
from workbench.data.store import open_locked_store, update_store, write_catalogue
from workbench.data.synthetic.generator import GENERATOR_VERSION
from workbench.data.synthetic.scenes import SCENES, render_subject
from workbench.data.walks import Walks

DEMOS = {"studio": ("short-studio", 20, 1), "wild": ("wild", 80, 2)}  # scene, subject count and seed
MAX_SUBJECT_COUNT = 100_000


def _prepare_subject(scene: str, seed: int, subject_index: int) -> Packed:
    subject = f"{subject_index + 1:03d}"
    clips = [
        Clip(f"{subject}/{index}", frames, extras={"subject": subject, **labels})
        for index, (labels, frames) in enumerate(render_subject(SCENES[scene], seed, subject_index))
    ]
    return pack(str(subject_index), [Prepared(clips)])


def synthetic_walks(people: int, *, scene: str = "studio", seed: int = 0, workers: int | None = None) -> Walks:
    """Generate walkers on the CPU, or reopen them from the cache.

    Parameters
    ----------
    people
        The number of subjects. A larger number adds subjects, and leaves the earlier ones as they are.
    scene
        ``studio`` (CASIA-B's plan, 110 walks each), ``short-studio`` (44 walks of one stride), ``wild`` (4 long walks
        that turn, pause and are occluded) or ``varied`` (8 short walks under any camera).
    seed
        Each seed is a different population.
    workers
        The number of parallel workers; by default, one for each core.

    Returns
    -------
    The walks.

    Examples
    --------
    >>> len(wb.data.synthetic_walks(1, scene="varied", seed=7))
    8
    """
    validate_choice("scene", scene, SCENES)
    people, seed = validate_integer("people", people, 1, MAX_SUBJECT_COUNT), validate_integer("seed", seed, 0)
    directory = get_cache_directory("walks") / f"synthetic{GENERATOR_VERSION}-{scene}-{people}-{seed}"
    with open_locked_store(directory) as store:
        if store.get_header() is None:
            jobs = {str(index): partial(_prepare_subject, scene, seed, index) for index in range(people)}
            update_store(store, jobs, workers=workers, description="Rendering walkers")
            rows = [(clip, clip.extras) for clip in natsorted(store.get_clips(), key=lambda clip: clip.path)]
            # The version is in the name, because a seed gave other subjects in an earlier generator.
            header = {"dataset": f"synthetic walkers {seed} (v{GENERATOR_VERSION})", "protocol": SCENES[scene].protocol}
            write_catalogue(store, rows, header | {"layout": "synthetic", "origin": "synthetic"})
    return Walks.open(directory)


def demo(kind: str = "studio") -> Walks:
    """Return the built-in synthetic walkers, which are rendered on first use.

    Parameters
    ----------
    kind
        ``"studio"``: 20 subjects from 11 views, walking normally, with a bag and in a coat. ``"wild"``: 80 subjects on
        long walks that turn, pause and are occluded.

    Returns
    -------
    The walks.

    Examples
    --------
    >>> len(wb.data.demo().subjects)
    20
    """
    validate_choice("demo", kind, DEMOS)
    scene, subject_count, seed = DEMOS[kind]
    return synthetic_walks(subject_count, scene=scene, seed=seed)
