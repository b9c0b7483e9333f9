"""Independent truth: list a small grid, ask the user's own model, and price every point by the book.

Nothing here uses sapper, except to build the `Threat` that says the same as a `Grid`.
"""

from dataclasses import dataclass, field
from itertools import product

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import sapper

NORMS = ["l0", "l1", "l2", "linf"]
CONSTRAINTS = ["plain", "prices", "one-way", "relations", "everything"]
VALUES = {
    "count": [0, 1, 2, 3, 4],
    "share": [0.0, 0.25, 0.5, 0.75, 1.0],
    "colour": ["blue", "green", "red"],
    "level": [-2.0, -1.0, 0.0, 1.0],
    "size": [0, 2, 4],
}
RELATIONS = {
    "count <= size + 2*share + 2": lambda t: t["count"] <= t["size"] + 2 * t["share"] + 2,
    "if level > 0 then count > 0": lambda t: ~(t["level"] > 0) | (t["count"] > 0),
    'if colour == "red" then share >= 0.25': lambda t: (t["colour"] != "red") | (t["share"] >= 0.25),
}


def table(seed, n_classes=2, n_rows=300, gaps=True):
    """Rows on the grid that obey `RELATIONS`, with string labels that depend on every column.

    With ``n_classes=0``, a number to regress on.
    """
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({name: rng.choice(values, 2 * n_rows) for name, values in VALUES.items()})
    X = X[np.all([holds(X) for holds in RELATIONS.values()], axis=0)][:n_rows].reset_index(drop=True)
    signal = X.drop(columns="colour").to_numpy() @ (rng.choice([-1, 1], 4) * [0.7, 2.5, 0.8, 0.5])
    signal += X["colour"].map(dict(zip(VALUES["colour"], rng.normal(size=3)))).to_numpy(float)
    signal += 0.6 * X["share"] * X["level"] + rng.normal(0, 0.5, len(X))
    if gaps:
        X.loc[rng.random(len(X)) < 0.1, "level"] = np.nan
    if not n_classes:
        return X, signal.to_numpy()
    return X, np.array([f"class {k}" for k in pd.qcut(signal, n_classes, labels=False)])


def pipeline(estimator, scaler=StandardScaler):
    """An estimator behind the usual preprocessing for `table`."""
    numbers = make_pipeline(SimpleImputer(add_indicator=True), scaler())
    columns = [
        ("numbers", numbers, ["count", "share", "level", "size"]),
        ("text", OneHotEncoder(), ["colour"]),
    ]
    return make_pipeline(ColumnTransformer(columns), estimator)


@dataclass
class Grid:
    """A threat over `table` whose points can be listed."""

    norm: str
    prices: dict = field(default_factory=dict)
    immutable: list = field(default_factory=list)
    increase_only: list = field(default_factory=list)
    decrease_only: list = field(default_factory=list)
    relations: dict = field(default_factory=dict)
    target: list | None = None
    deviation: float | None = None
    budget: float | None = None

    @classmethod
    def of(cls, norm, constraints, **more):
        settings = {}
        if constraints in ("prices", "everything"):
            settings["prices"] = {
                "count": (0.5, 1.25),
                "share": (3, 2),
                "colour": (1.5, 1.5),
                "size": (0.3, 0.3),
            }
        if constraints in ("one-way", "everything"):
            settings |= {"immutable": ["size"], "increase_only": ["count"], "decrease_only": ["level"]}
        if constraints in ("relations", "everything"):
            settings["relations"] = RELATIONS
        return cls(norm, **settings, **more)

    def threat(self, **more):
        return sapper.Threat(
            norm=self.norm,
            budget=self.budget,
            bounds={name: (values[0], values[-1]) for name, values in VALUES.items() if name != "colour"},
            weights=self.prices,
            immutable=self.immutable,
            increase_only=self.increase_only,
            decrease_only=self.decrease_only,
            integer=["count", "level"],
            step={"share": 0.25, "size": 2},
            relations=list(self.relations),
            target=self.target,
            deviation=self.deviation,
            **more,
        )

    def cost(self, row, points):
        """The cost of each of a frame's points; infinite for those that the threat forbids."""
        costs, allowed = [], np.ones(len(points), dtype=bool)
        for name, values in VALUES.items():
            column = points[name]
            if pd.isna(row[name]):
                allowed &= column.isna().to_numpy()
                continue
            allowed &= column.isin(values).to_numpy()
            change = (column != row[name] if name == "colour" else column - row[name]).to_numpy(float)
            allowed &= (change >= 0) | (name not in self.immutable + self.increase_only)
            allowed &= (change <= 0) | (name not in self.immutable + self.decrease_only)
            down, up = self.prices.get(name, (1, 1))
            costs.append(np.where(change > 0, up, down) * (change != 0 if self.norm == "l0" else abs(change)))
        for holds in self.relations.values():
            allowed &= holds(points).to_numpy()
        order = {"l0": 1, "l1": 1, "l2": 2, "linf": np.inf}[self.norm]
        return np.where(allowed, np.linalg.norm(np.nan_to_num(costs), order, axis=0), np.inf)

    def evades(self, predicted, label):
        if self.deviation is not None:
            return np.abs(predicted - label) > self.deviation
        return (predicted != label) & (self.target is None or np.isin(predicted, self.target))

    def cheapest(self, predict, X, y):
        """Each row's least cost of evasion, by trying every point."""
        values = VALUES | {"level": VALUES["level"] + [np.nan] * bool(X["level"].isna().any())}
        points = pd.DataFrame(product(*values.values()), columns=list(values)).astype(X.dtypes)
        predicted = np.asarray(predict(points))
        costs = (
            np.where(self.evades(predicted, label), self.cost(row, points), np.inf)
            for label, row in zip(y, X.to_dict("records"))
        )
        return np.array([cost.min() for cost in costs])

    def check(self, result, predict, X, y, *, closed):
        """Every bracket holds the truth, every witness is valid, and if `closed`, nothing is left open."""
        live = np.isin(result.status, ["evaded", "certified", "unknown"])
        assert live.any()
        truth = self.cheapest(predict, X, y)[live]
        lower, upper = result.lower[live], result.upper[live]
        assert (lower <= truth * (1 + 1e-9)).all(), "a false proof"
        assert (upper >= truth * (1 - 1e-9)).all(), "a witness that is too cheap"
        evaded = result.status == "evaded"
        pd.testing.assert_frame_equal(result.adversarial[~evaded], X[~evaded], check_categorical=False)
        if evaded.any():
            assert self.evades(np.asarray(predict(result.adversarial))[evaded], np.asarray(y)[evaded]).all()
        for i in np.flatnonzero(evaded):
            np.testing.assert_allclose(
                self.cost(X.iloc[i], result.adversarial.iloc[[i]]), result.upper[i], rtol=1e-9
            )
        if closed and self.budget is None:
            assert result.exact[live].all(), result.to_frame()[live & ~result.exact]
            np.testing.assert_allclose(upper, truth, rtol=1e-4)
        if closed:
            within = np.isfinite(truth) & (
                truth <= (np.inf if self.budget is None else self.budget * (1 + 1e-9))
            )
            np.testing.assert_array_equal(result.status[live], np.where(within, "evaded", "certified"))
        return truth
