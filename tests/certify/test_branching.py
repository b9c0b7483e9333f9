from functools import cache
from itertools import pairwise, product

import numpy as np
import pytest
import torch
from scipy.optimize import linprog
from sklearn.neural_network import MLPClassifier
from small_nets import NETS, images, small_net
from smooth_models import deviation, on_grid, on_plane
from torch import nn
from truth import Grid

import sapper
from sapper.attacks import GradientSearch
from sapper.certify import BranchAndBound, Crown, OptimisedCrown
from sapper.certify.propagation import Enclosure
from sapper.certify.reduced import reduce
from sapper.certify.region import Box
from sapper.certify.slopes import Dual
from sapper.models.deep.maps import Sparse
from sapper.models.deep.reader import read_module
from sapper.problem.projection import Moves, project

SIZES = (3, 4, 3, 3)


def layers_of(seed):
    rng = np.random.default_rng(seed)
    return [(rng.normal(size=(a, b)), 0.3 * rng.normal(size=b)) for a, b in pairwise(SIZES)]


def as_module(layers):
    parts = []
    for weights, bias in layers:
        parts += [nn.Linear(*weights.shape), nn.ReLU()]
        parts[-2].load_state_dict({"weight": torch.tensor(weights.T), "bias": torch.tensor(bias)})
    return nn.Sequential(*parts[:-1])


def as_perceptron(layers):
    model = MLPClassifier(SIZES[1:-1], max_iter=1, random_state=0).fit(np.eye(3), range(3))
    model.coefs_, model.intercepts_ = map(list, zip(*layers))
    return model


@cache
def least_by_class(seed, norm):
    """The least cost at which each class wins within [-2, 2], from the row 0: one LP for each activation pattern."""
    layers, least = layers_of(seed), np.full(3, np.inf)
    sizes = np.eye(3) if norm == "l1" else np.ones((3, 1))
    for pattern in product(*(product((0, 1), repeat=n) for n in SIZES[1:-1])):
        form, rules = np.eye(4)[:, :3], []  # the units, as functions of the inputs and 1
        for (weights, bias), on in zip(layers, [*pattern, None]):
            form = form @ weights + np.eye(4)[:, 3:] * bias
            if on:
                rules.append(form * (1 - 2 * np.array(on)))
                form = form * on
        for winner in range(3):
            rows = np.hstack([*rules, form - form[:, [winner]]]).T
            left = np.block(
                [[rows[:, :3], 0 * rows[:, :3] @ sizes], [np.eye(3), -sizes], [-np.eye(3), -sizes]]
            )
            cost, right = np.append(np.zeros(3), np.ones(sizes.shape[1])), np.append(-rows[:, 3], np.zeros(6))
            found = linprog(cost, left, right, bounds=(-2, 2))
            if found.status == 0:
                least[winner] = min(least[winner], found.fun)
            elif not winner and linprog(cost, left[:7], right[:7], bounds=(-2, 2)).status:
                break
    return least


@pytest.mark.parametrize("split", ["units", "inputs"])
@pytest.mark.parametrize("build", [as_module, as_perceptron])
@pytest.mark.parametrize(("seed", "norm"), [(0, "linf"), (1, "l1"), (2, "linf"), (3, "l1")])
def test_it_agrees_with_every_activation_pattern(seed, norm, build, split, monkeypatch):
    monkeypatch.setattr(Sparse, "suits", lambda _: seed > 1)
    model, least, X = build(layers_of(seed)), least_by_class(seed, norm), np.zeros((1, 3))
    rivals = [c for c in np.argsort(least)[1:] if least[c] < np.inf]
    assert rivals
    for target, exact in ((None, least[rivals[0]]), ([rivals[-1]], least[rivals[-1]])):
        for share, status in ((0.98, "certified"), (1.02, "evaded")):
            threat = sapper.Threat(norm, budget=share * exact, bounds=(-2, 2), target=target)
            found = sapper.audit(
                model, X, None, threat, methods=[BranchAndBound(split=split)], time_limit=None
            )
            assert found.status[0] == status


@pytest.mark.parametrize("seed", [0, 2])
def test_without_a_budget_it_narrows_the_bracket_from_both_ends(seed):
    exact, threat = np.sort(least_by_class(seed, "linf"))[1], sapper.Threat("linf", bounds=(-2, 2))
    model, methods = as_perceptron(layers_of(seed)), [BranchAndBound()]
    found = sapper.audit(model, np.zeros((1, 3)), None, threat, methods=methods, time_limit=None)
    assert found.lower[0] <= exact + 1e-9 <= found.upper[0] + 2e-9
    assert found.exact[0]


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
@pytest.mark.parametrize("name", NETS)
def test_optimised_bounds_hold_in_their_branches(name, norm, monkeypatch):
    """Each branch takes some of its splits from a point that an attack found, so its bound must cover that point."""
    monkeypatch.setattr(Sparse, "suits", lambda _: True)
    generator, radius = torch.Generator().manual_seed(1), {"linf": 0.1, "l2": 0.6, "l1": 2.0}[norm]
    graph, x = read_module(small_net(name, 1), images(1)).changed(torch.Tensor.detach), images(1).flatten(1)
    moves, sums = (
        Moves(norm, torch.ones(72), torch.ones(72), x, 1 - x),
        torch.randn(8, 3, generator=generator),
    )
    box = Box.within(x, moves, radius)
    enclosure = Enclosure(graph, box)
    reduced, change = reduce(enclosure, box, sums, torch.zeros(8), np.inf), torch.zeros(8, 72)
    for _ in range(10):
        (way,) = torch.autograd.grad((graph.forward(x + change.requires_grad_()) * sums).sum(), change)
        change = project(moves, change.detach() + radius * way / (way.abs().amax(1, True) + 1e-9), radius)
    reached = (graph.forward(x + change) * sums).sum(1)
    torch.testing.assert_close(reduced.graph.forward(change).diag(), reached, rtol=0, atol=1e-4)

    dual, values = Dual(reduced), [change]
    dual.tighten(4)
    branches = dual.start(torch.eye(8), len(dual.lines))
    dual.improve(branches, 10, 0.5)
    value, slopes = enclosure.above(sums[None])
    assert branches.bound.sum() <= (value + box.rise(slopes)).sum() + 0.01
    for k, layer in enumerate(reduced.graph.layers[:-1]):
        inner = layer.inner(values)
        values.append(layer.activation.value(inner))
        assert ((dual.low[k] <= inner) & (inner <= dual.high[k])).all()
        branches.signs[k] = (
            inner.sign() * dual.unstable[k] * (torch.rand(inner.shape, generator=generator) < 0.8)
        )
    dual.improve(branches, 20, 0.3)
    assert (reached <= branches.bound).all()
    if dual.has_hull:
        dual.fit_hull(branches.take([0]), 10, None)
        dual.improve(branches, 5, 0.3)
        assert (reached <= branches.bound).all()


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_a_small_module_is_searched_in_numpy_at_its_own_precision(norm):
    """The allowances for rounding go by the arrays' precision, and must also cover what torch computed."""
    x, one = torch.full((1, 3), 0.5), torch.ones(3)
    graph = read_module(as_module(layers_of(0)).float(), x).changed(torch.Tensor.detach)
    box = Box.within(x, Moves(norm, one, one, 9 * x, 9 * x), 2.0)
    dual = Dual(reduce(Enclosure(graph, box), box, torch.eye(3), torch.zeros(3), np.inf))
    dual.tighten(2)
    branches = dual.start(np.eye(3, dtype=np.float32), len(dual.lines))
    found = dual.improve(branches, 3, 0.5)
    assert {part.dtype for part in (branches.bound, found.change, *dual.low)} == {np.dtype(np.float32)}


@pytest.mark.parametrize("seed", range(3))
def test_hull_planes_hold_at_every_corner_and_beat_the_lines(seed, monkeypatch):
    monkeypatch.setattr(Sparse, "suits", lambda _: True)
    generator = torch.Generator().manual_seed(seed)
    first, second, sides = (
        torch.randn(shape, generator=generator) for shape in ((8, 12), (12, 1), (2, 1, 8))
    )
    net = as_module([(first.numpy(), np.zeros(12)), (second.abs().numpy(), np.zeros(1))]).requires_grad_(
        False
    )
    box = Box(torch.zeros(1, 8), *sides.abs())
    enclosure = Enclosure(read_module(net, box.lifted), box)
    dual = Dual(reduce(enclosure, box, torch.ones(1, 1), torch.zeros(1), np.inf))
    branch = dual.start(torch.ones(1, 1), 1)
    dual.improve(branch, 0, 0)
    by_lines = branch.bound
    dual.fit_hull(branch, 20, None)
    corners = torch.cartesian_prod(*torch.cat([-box.down, box.up]).T)
    assert (net[:2](corners) <= dual.hull.offset + dual.hull.map.forward(corners)).all()
    assert net(corners).max() <= branch.bound < 0.97 * by_lines


@pytest.mark.parametrize("name", ["relu", "tanh", "poly regression"])
def test_each_method_proves_more_and_none_passes_an_attack(name):
    model, X = on_plane(name)
    threat = sapper.Threat("l2", deviation=deviation(name))
    found = [
        sapper.audit(model, X[:3], None, threat, methods=[GradientSearch(), Crown(), *more], time_limit=None)
        for more in ([], [OptimisedCrown()], [BranchAndBound()])
    ]
    assert (found[0].lower <= found[1].lower).all()
    assert name != "relu" or found[0].lower.sum() < found[1].lower.sum()
    assert (found[2].lower > 0.999 * found[2].upper).all()


@pytest.mark.parametrize("norm", ["l0", "l1", "l2", "linf"])
def test_steps_and_categories_against_every_point(norm):
    (model, X, y), grid = on_grid("relu"), Grid.of(norm, "prices")
    result = sapper.audit(
        model, X[:3], y[:3], grid.threat(), methods=[BranchAndBound(rounds=3)], time_limit=None
    )
    grid.check(result, model.predict, X[:3], y[:3], closed=False)


def test_a_search_that_is_cut_short_proves_nothing():
    net, x = small_net("dense"), images(3)
    upper = sapper.audit(net, x, None, sapper.Threat("linf"), certify=False).upper
    threat = sapper.Threat("linf", budget=1.001 * float(upper.max()))
    for method, seconds in (
        (BranchAndBound(rounds=0), None),
        (BranchAndBound(), 1e-3),
        (OptimisedCrown(), None),
    ):
        assert (
            "certified" not in sapper.audit(net, x, None, threat, methods=[method], time_limit=seconds).status
        )


def test_a_sparse_map_is_its_matrix():
    weights, values = images(5).flatten(1).sub(0.8).relu(), images(2)[:, 0, :, :5]
    linear = Sparse.of(weights).changed(torch.neg)
    torch.testing.assert_close(linear.backward(linear.forward(values)), values @ weights @ weights.T)


@pytest.mark.parametrize("settings", [{"split": "both"}, {"rounds": -1}])
def test_bad_settings(settings):
    with pytest.raises(sapper.InputError, match=next(iter(settings))):
        BranchAndBound(**settings)
