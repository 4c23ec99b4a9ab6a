"""How many elements each dataset of a mixture contributes to an epoch."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate, pairwise

from shardmill.errors import UsageError


@dataclass(frozen=True)
class Proportions:
    """A mixture's `weights`, `repeats` and `epoch_size` options."""

    weights: Sequence[float] | None
    repeats: Sequence[float] | None
    epoch_size: int | None

    def count_elements(self, sizes: list[int]) -> list[int]:
        """Return the number of elements that each dataset contributes to an epoch.

        Args:
            sizes: The elements in one source epoch of each dataset.

        Raises:
            UsageError: If an empty dataset has a weight.
        """
        if self.weights is None:
            repeats = self.repeats or [1] * len(sizes)
            return [round(size * repeat) for size, repeat in zip(sizes, repeats, strict=True)]
        for index, (size, weight) in enumerate(zip(sizes, self.weights, strict=True)):
            if weight and not size:
                raise UsageError(f"Dataset {index} of the mixture has the weight {weight}, but no rows.")
        return allocate_counts(self.weights, self.epoch_size or sum(sizes))


def allocate_counts(weights: Sequence[float], total: int) -> list[int]:
    """Return integers that sum to `total`, each within 1 of its exact proportion by `weights`.

    Args:
        weights: Non-negative numbers with a positive sum.
        total: The number of elements to distribute.
    """
    sums = list(accumulate(map(Fraction, weights), initial=Fraction()))
    boundaries = [round(total * partial_sum / sums[-1]) for partial_sum in sums]
    return [stop - start for start, stop in pairwise(boundaries)]
