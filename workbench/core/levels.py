"""How a model's window and k relate to its weights."""

from enum import StrEnum


class Level(StrEnum):
    """The values are stored in files and results. ``description`` is the display text."""

    UNTRAINED = "untrained"
    PRETRAINED = "pretrained"
    IMPORTED = "imported"
    RETRAINED = "retrained"
    HEAD_REFITTED = "head refitted"
    AS_TRAINED = "as trained"

    @property
    def description(self) -> str:
        return {
            Level.UNTRAINED: "untrained weights",
            Level.PRETRAINED: "pretrained weights, unchanged",
            Level.IMPORTED: "imported weights",
            Level.RETRAINED: "trained at these settings",
            Level.HEAD_REFITTED: "head refitted at this window and k",
            Level.AS_TRAINED: "window or k changed without retraining",
        }[self]
