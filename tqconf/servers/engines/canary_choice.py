"""Which canary stands in for a recipe's model."""

from tqconf.canaries import CANARIES, Canary, family_named_in
from tqconf.canaries.files import canary_meant_by
from tqconf.servers.engines.base import Recipe


def canary_for(recipe: Recipe) -> Canary:
    """Return the canary that is named, or one of the model's family and heads. An unknown model gets the hybrid."""
    if named := canary_meant_by(recipe.model):
        return named
    if recipe.geometry:
        return Canary.like(recipe.geometry)
    return CANARIES[family_named_in(str(recipe.model)) or "hybrid"]
