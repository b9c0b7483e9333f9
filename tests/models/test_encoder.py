import tracemalloc

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeRegressor

import sapper
from sapper.problem.problem import compile_problem


@pytest.mark.parametrize("estimator", [Ridge(), DecisionTreeRegressor(max_depth=3)])
def test_many_categories_are_read_without_a_table_of_their_square(estimator):
    count, rng = 4000, np.random.default_rng(0)
    X = pd.DataFrame({"shop": [f"s{k}" for k in range(count)], "kind": rng.choice(list("abc"), count)})
    model = make_pipeline(OneHotEncoder(), estimator).fit(X, rng.normal(size=count))
    threat = sapper.Threat("l0", deviation=1)
    compile_problem(model, X[:5], None, threat)  # loads the compiled loops
    tracemalloc.start()
    problem = compile_problem(model, X[:5], None, threat)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * count**2 / 2
    z = np.column_stack([rng.integers(count, size=50), rng.integers(3, size=50)]).astype(float)
    np.testing.assert_allclose(
        problem.core.scores(z)[:, 1], model.predict(problem.space.decode(z)), atol=1e-9
    )
