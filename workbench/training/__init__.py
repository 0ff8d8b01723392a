"""Recipes, losses and the training loop."""

from workbench.training.recipes import RECIPES, Recipe
from workbench.training.run import Run

__all__ = ["RECIPES", "Recipe", "Run"]
