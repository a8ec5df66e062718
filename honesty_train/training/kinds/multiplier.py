"""The Lagrange multiplier of Safe RLHF (Dai et al., 2024): the price of one unit of cost.

As there, its logarithm climbs while the budget is broken and sinks while it is slack. That alone overshoots, since
the policy follows late, so a term proportional to the present excess damps it (Stooke et al., 2020).
"""

import math
from dataclasses import dataclass

from honesty_train.recipe.schema import MultiplierSettings

BOUNDS = (math.log(1e-3), math.log(1e3))
SMOOTHING = 0.3  # the newest batch's part in the running excess


@dataclass
class Multiplier:
    settings: MultiplierSettings
    budget: float
    learned: float = 0.0  # in the logarithm, since the start
    excess: float = 0.0

    @property
    def value(self) -> float:
        return math.exp(self._bounded(self.learned + self.settings.damping * self.excess)) * self.settings.start

    def update(self, mean_cost: float) -> None:
        excess = max(-1.0, min(1.0, mean_cost - self.budget))  # a cost model's scale is its own
        self.excess += SMOOTHING * (excess - self.excess)
        self.learned = self._bounded(self.learned + self.settings.rate * excess)

    def _bounded(self, change: float) -> float:
        low, high = (bound - math.log(self.settings.start) for bound in BOUNDS)
        return max(low, min(high, change))
