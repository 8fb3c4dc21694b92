"""How far a policy strays from logged steps."""

import numpy as np

_PATHS = 256
_PROBES = 1000
_LEAST_RADIUS, _MOST_RADIUS = 0.25, 1.2
_UNRELATED = 1.4  # Two random observations are √2 apart, and so at least are two states of a `Discrete` space.
_FAR = 4  # Radii.


class Support:
    """The logged pairs of an observation and an action, as points in which each of the two has a variance of 1.

    A pair is within the support if it is at most twice as far from a logged one as 99% of the logged pairs are from
    those of other episodes.
    """

    def __init__(self, points: np.ndarray, episode_ids: np.ndarray, *, drifts: np.ndarray) -> None:
        """`drifts` marks the coordinates that are an observation's continuous numbers."""
        from scipy.spatial import KDTree  # Importing SciPy would slow the start of every run.

        self._drifts = drifts
        distinct, groups, self._counts = np.unique(points, axis=0, return_inverse=True, return_counts=True)
        self._tree, self._rows = KDTree(distinct), np.argsort(groups.ravel(), kind="stable")
        self._offsets = np.cumsum(self._counts) - self._counts
        is_probed = episode_ids % 10 == 0
        probes = np.random.default_rng(0).choice(points[is_probed], _PROBES)
        distances = KDTree(np.unique(points[~is_probed], axis=0)).query(probes)[0]
        spacing = np.quantile(np.where(distances < _UNRELATED, distances, 0.0), 0.99)
        self._radius = np.clip(2 * spacing, _LEAST_RADIUS, _MOST_RADIUS)

    def shares_outside(
        self, starts: np.ndarray, successors: np.ndarray, discounts: np.ndarray, *, length: int, seed: int
    ) -> tuple[float, float]:
        """The discounted share of a policy's steps from its first one outside the support on; and from its
        first one far outside, such as an action that a discrete state never had.

        At each step a path moves as the nearest logged step did. It keeps its offset from that one, or it could never
        drift out of the data.

        Args:
            starts: The first observations, with the policy's actions.
            successors: For each logged step its successor, with the policy's action.
            length: Of the paths. One that keeps half of its weight for longer counts as outside.
        """
        rng = np.random.default_rng(seed)
        points = starts[np.resize(rng.permutation(len(starts)), _PATHS)]
        weights, total, farthest, outside = np.ones(_PATHS), np.zeros(_PATHS), np.zeros(_PATHS), np.zeros((2, _PATHS))
        radii = self._radius * np.array([[1], [_FAR]])
        low, high = successors.min(0), successors.max(0)
        for _ in range(length):
            distances, groups = self._tree.query(points)
            farthest = np.maximum(farthest, distances)
            total, outside = total + weights, outside + weights * (farthest > radii)
            rows = self._rows[self._offsets[groups] + rng.integers(self._counts[groups])]
            points = np.clip(successors[rows] + self._drifts * (points - self._tree.data[groups]), low, high)
            weights = weights * discounts[rows]
            if not weights.any():
                break
        unsupported, far = np.where(weights > 0.5, total, outside).sum(1) / total.sum()
        return float(unsupported), float(far)
