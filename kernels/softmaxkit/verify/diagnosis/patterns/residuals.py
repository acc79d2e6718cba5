"""Some failing rows, as the patterns read them: [rows, entries], in f64."""

from typing import NamedTuple

import numpy as np

from softmaxkit.dtypes import Array
from softmaxkit.masks import HIGHEST_FILL

UNEXPLAINED = 0.02  # of an error's size, which a pattern may leave over


class Residual(NamedTuple):
    """One way to measure the errors."""

    label: str
    values: Array  # NaN where it says nothing
    noise: Array  # what rounding may add to them
    is_ratio: bool = False  # the values are logarithms of factors

    @property
    def usable(self) -> Array:
        return np.asarray(np.isfinite(self.values) & np.isfinite(self.noise))

    def means(self, groups: Array) -> Array:
        """For each entry, the mean of those in its row and group, weighted by how exact they are."""
        usable, count = self.usable, int(groups.max()) + 1
        labels = np.arange(len(self.values))[:, None] * count + np.broadcast_to(groups, usable.shape)
        noise = np.where(usable, np.maximum(self.noise, 1e-300), np.inf)
        weight = np.where(usable, np.maximum((noise.min(1, keepdims=True) / noise) ** 2, 1e-30), 0.0)
        sums = [
            np.bincount(labels.ravel(), part.ravel()) for part in (np.where(usable, self.values, 0) * weight, weight)
        ]
        return np.asarray((sums[0] / sums[1])[labels])

    def is_constant_in(self, groups: Array) -> Array:
        """For each row that has a usable value."""
        means = self.means(groups)
        slack = UNEXPLAINED * np.where(self.usable, np.abs(means), 0.0).max(1, keepdims=True)
        return np.asarray(~(np.abs(self.values - means) > self.noise + slack).any(1))[self.usable.any(1)]

    def amount(self, values: Array) -> str:
        """The range of these values, in words."""
        low, high = (np.exp(end) if self.is_ratio else end for end in (np.nanmin(values), np.nanmax(values)))
        digits = 3 + int(np.clip(-np.log10(max(abs(low - 1), abs(high - 1), 1e-9)), 0, 9)) * self.is_ratio
        span = " to ".join(dict.fromkeys(f"{end:.{digits}g}" for end in (low, high)))
        return f"a factor of {span}" if self.is_ratio else span


class Residuals(NamedTuple):
    expected: Array
    observed: Array
    wrong: Array
    measures: list[Residual]  # the most telling first
    logit: Array  # or whatever the right value follows from
    logit_name: str
    columns: Array  # each entry's place in its row
    nothing: float  # what a dropped entry holds
    by_position: tuple[Array, ...] = ()  # what else differs from position to position, such as a bias

    def near_the_errors(self, count: int) -> Residuals:
        """At most so many neighbouring entries of each row."""
        start = int(np.clip(self.wrong.any(0).argmax() - count // 4, 0, max(0, len(self.columns) - count)))

        def cut(values: Array) -> Array:
            return np.broadcast_to(values, self.wrong.shape)[:, start : start + count]

        measures = [one._replace(values=cut(one.values), noise=cut(one.noise)) for one in self.measures]
        sides = cut(self.expected), cut(self.observed), cut(self.wrong), measures, cut(self.logit)
        columns = self.columns[start : start + count]
        return Residuals(*sides, self.logit_name, columns, self.nothing, tuple(map(cut, self.by_position)))

    def is_nothing(self, values: Array) -> Array:
        return np.asarray(values <= HIGHEST_FILL if self.nothing < 0 else values == 0)


def ratio(expected: Array, observed: Array, noise: Array) -> Residual:
    """`noise` is absolute."""
    relative = noise / np.abs(observed)
    values = np.where(relative < 0.5, np.log(observed / expected), np.nan)
    return Residual("log(observed / expected)", values, relative, is_ratio=True)


def difference(expected: Array, observed: Array, noise: Array) -> Residual:
    return Residual("observed - expected", observed - expected, noise)
