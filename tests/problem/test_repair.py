import numpy as np
import pandas as pd
import pytest
from truth import NORMS, RELATIONS, Grid, table

import sapper
from sapper.problem.problem import compile_problem
from sapper.problem.repair import repair


def compiled(X, threat):
    problem = compile_problem(lambda rows: np.zeros(len(rows), dtype=int), X, None, threat)
    return problem.rules, problem.space.codec.encode(slice(None))


def mended(row, attacked, relations, **settings):
    X = pd.DataFrame([row], columns=list("abc"), dtype=float)
    rules, x = compiled(X, sapper.Threat(norm="l1", relations=relations, **settings))
    return repair(rules, x, np.array([attacked], dtype=float))[0]


@pytest.mark.parametrize(
    ("row", "attacked", "relations", "settings", "expected"),
    [
        ([1, 3, 5], [4, 3, 5], ["a <= b"], {}, [4, 4, 5]),
        ([1, 3, 5], [4, 3, 5], ["a <= b"], {"immutable": ["b"]}, [3, 3, 5]),
        ([1, 3, 5], [4, 3, 5], ["a < b"], {"integer": ["b"]}, [4, 5, 5]),
        ([1, 3, 5], [4.2, 3, 5], ["a <= b"], {"step": {"b": 0.5}}, [4.2, 4.5, 5]),
        ([1, 3, 5], [9, 3, 5], ["a <= b", "b <= c"], {}, [9, 9, 9]),
        ([1, 3, 5], [9, 3, 5], ["a <= b", "b <= c"], {"immutable": ["c"]}, [5, 5, 5]),
        ([1, 3, 5], [9, 3, 5], ["a <= b + c"], {"weights": {"b": (1, 2)}}, [9, 3, 6]),
        ([0.4, 0.2, 0.4], [0.9, 0.2, 0.4], ["a + b + c == 1"], {"bounds": (0, 1)}, [0.9, 0, 0.1]),
        ([0, 0, 0], [2, 0, 0], ["if a > 0 then b > 0"], {"integer": ["b"]}, [2, 1, 0]),
        ([0, 0, 0], [2, 0, 7], ["if a > 0 then b > 3"], {"bounds": {"b": (0, 2)}}, [0, 0, 7]),
        ([2, 3, 0], [3, 3, 7], ["3*a == 2*b"], {"step": {"a": 1, "b": 7}, "bounds": (0, 20)}, [2, 3, 7]),
        ([4, 3, 0], [4, 3, 1], ["a <= b"], {"immutable": ["a"]}, [4, 4, 1]),
        ([1, np.nan, 0], [4, np.nan, 0], ["a <= b", "a <= c + 2"], {}, [4, np.nan, 2]),
    ],
)
def test_least_valid_mend(row, attacked, relations, settings, expected):
    np.testing.assert_allclose(mended(row, attacked, relations, **settings), expected, atol=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
@pytest.mark.parametrize("relation", ["a + b + c == {}", "a < b + c + {}", "if a > 0 then d > 0"])
def test_the_attack_is_kept_at_any_scale_and_precision(dtype, scale, relation):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.dirichlet(np.ones(3), 200) * scale, columns=list("abc")).assign(d=0).astype(dtype)
    rules, x = compiled(X, sapper.Threat(relations=[relation.format(scale)]))
    z = rules.space.snap(x, x + [3 * scale, 0, 0, 0] * rng.random(x.shape))
    fixed = repair(rules, x, z)
    assert not rules.hold(z).all()
    assert rules.hold(fixed).all()
    assert rules.space.allows(x, fixed).all()
    np.testing.assert_array_equal(fixed[:, 0], z[:, 0])
    assert (np.abs(fixed - z).sum(axis=1) <= np.abs(z - x).sum(axis=1) + 1e-5 * scale + 1e-9).all()


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("constraints", ["relations", "everything"])
def test_any_point_on_a_mixed_grid_is_mended(norm, constraints):
    rules, x = compiled(table(0)[0], Grid.of(norm, constraints).threat())
    z = rules.space.snap(x, x + np.random.default_rng(0).normal(0, 2, x.shape))
    given, lawful = z.copy(), rules.hold(z)
    fixed = repair(rules, x, z)
    np.testing.assert_array_equal(z, given)
    np.testing.assert_array_equal(fixed[lawful], z[lawful])
    assert (~lawful).sum() > 20
    assert rules.space.allows(x, fixed).all()
    assert all(holds(rules.space.codec.decode(fixed)).all() for holds in RELATIONS.values())


def test_a_category_is_changed_to_mend_a_clause():
    X = pd.DataFrame({"a": [0.0, 1.0], "kind": ["x", "y"]})
    rules, x = compiled(X, sapper.Threat(relations=['if a > 0 then kind == "y"']))
    fixed = rules.space.codec.decode(repair(rules, x, x + np.array([2, 0])))
    assert fixed.to_dict("list") == {"a": [2, 3], "kind": ["y", "y"]}
