"""How a network is trained: the VPNet paper's recipes (its Table 1), and our own for small machines."""

import json
import math
from dataclasses import asdict, dataclass, fields, replace
from numbers import Real
from typing import Any

from workbench.core.errors import WorkbenchError
from workbench.core.validation import validate_choice, validate_integer


@dataclass(frozen=True)
class Recipe:
    """How to train. The defaults are the ``quick`` recipe, and ``wb.training.RECIPES`` has the others.

    Parameters
    ----------
    name
        The recipe that departures are reported from. Every other field is also a keyword of ``wb.train``.

    Examples
    --------
    >>> wb.training.Recipe(steps=100).batch
    (10, 3)
    """

    name: str = "quick"
    steps: int = 600
    batch: tuple[int, int] = (10, 3)  # subjects, and walks of each, over all processes
    frames: tuple[int, int] = (12, 20)  # one length in this range is drawn for each batch
    optimizer: str = "adamw"  # or "sgd", with momentum 0.9; or "muon", with AdamW for all but the hidden matrices
    learning_rate: float = 3e-3
    weight_decay: float = 0.05
    schedule: str = "cosine"  # after a warm-up; or "step", which divides by ten at each quarter
    margin: float = 0.2
    key_weight: float = 0.01
    class_weight: float = 0.3
    neighbour_weight: float = 0.0
    regression_weight: float = 0.0  # on the parameters of generated subjects
    flip: float = 0.5  # this and the next three are probabilities for each stored sequence
    rotate: float = 0.3
    perspective: float = 0.0
    erase: float = 0.3
    reshape: float = 1.0  # how far each subject's proportions are changed, alike in all their walks of a batch
    windows: tuple[int | None, ...] = ()  # if given, each step draws its window, or k, from these
    ks: tuple[int, ...] = ()
    freeze_norm: bool = False
    compile: bool = False  # on a GPU, compile the backbone: it takes a minute, and needs one length in frames
    validation: int | None = None  # subjects held out; None holds out a tenth where there are enough
    paper_model: str = ""
    paper_window: int | None = None

    def __post_init__(self) -> None:
        validate_integer("steps", self.steps, 1)
        validate_choice("optimizer", self.optimizer, ("adamw", "sgd", "muon"))
        validate_choice("schedule", self.schedule, ("cosine", "step"))
        if isinstance(self.frames, int):
            object.__setattr__(self, "frames", (self.frames, self.frames))
        for name, low in (("batch", 2), ("frames", 1)):
            pair = getattr(self, name)
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise WorkbenchError(f"{name}={pair!r} must be a pair, such as {getattr(Recipe, name)}.")
            object.__setattr__(self, name, tuple(validate_integer(name, number, low) for number in pair))
        validate_integer("The longest of frames", self.frames[1], self.frames[0])
        for name in ("windows", "ks"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        for name in (field.name for field in fields(self) if field.type is float):
            value, maximum = getattr(self, name), 1 if name in ("flip", "rotate", "perspective", "erase") else math.inf
            if not isinstance(value, Real) or not 0 <= float(value) <= maximum:
                raise WorkbenchError(f"{name}={value!r} is out of range. Use a number from 0 to {maximum}.")

    def get_learning_rate(self, step: int) -> float:
        """The learning rate at a step, counted from 0."""
        if self.schedule == "step":
            return self.learning_rate * 0.1 ** (4 * step // self.steps)
        warm_up = min(1.0, (step + 1) / max(0.05 * self.steps, 1))
        return self.learning_rate * warm_up * (1 + math.cos(math.pi * step / self.steps)) / 2

    def remove_augmentation(self) -> "Recipe":
        return replace(self, flip=0.0, rotate=0.0, perspective=0.0, erase=0.0, reshape=0.0)

    def to_dict(self) -> dict[str, Any]:
        return json.loads(json.dumps(asdict(self), default=lambda value: value.item()))


def _make_paper_recipe(
    name: str, model: str, window: int, batch: tuple[int, int], steps: int, augment: float
) -> Recipe:
    sgd = Recipe(optimizer="sgd", learning_rate=0.1, weight_decay=5e-4, schedule="step")
    plain = replace(sgd, erase=0.0, reshape=0.0, neighbour_weight=0.0, validation=0, frames=(20, 40))
    augmented = replace(plain, flip=augment, rotate=augment, perspective=augment)
    return replace(augmented, name=name, paper_model=model, paper_window=window, batch=batch, steps=steps)


RECIPES = {
    recipe.name: recipe
    for recipe in [
        Recipe(),
        Recipe("fine-tune", steps=200, learning_rate=5e-4),
        Recipe("refit", steps=80, learning_rate=2e-4, frames=(20, 40), class_weight=0.0, neighbour_weight=1.0),
        Recipe(
            "starter",
            steps=12_000,
            batch=(64, 3),
            frames=(40, 40),
            optimizer="muon",
            weight_decay=0.02,
            class_weight=0.0,
            neighbour_weight=1.0,
            regression_weight=2.0,
            compile=True,
        ),
        _make_paper_recipe("casia-b", "vpnet-t", 32, (8, 16), 40_000, augment=0.0),
        _make_paper_recipe("oumvlp", "vpnet-m", 16, (32, 8), 200_000, augment=0.0),
        _make_paper_recipe("gait3d", "vpnet-l", 16, (32, 4), 80_000, augment=0.2),
        _make_paper_recipe("grew", "vpnet-l", 16, (64, 4), 200_000, augment=0.2),
    ]
}
RECIPE_SETTINGS = [field.name for field in fields(Recipe) if not field.name.startswith(("name", "paper"))]


def resolve_recipe(recipe: str | Recipe) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    validate_choice("recipe", recipe, RECIPES)
    return RECIPES[recipe]


def list_differences(actual: dict[str, Any], expected: dict[str, Any]) -> list[str]:
    return [
        f"{name}={actual.get(name)!r}, not {value!r}" for name, value in expected.items() if actual.get(name) != value
    ]
