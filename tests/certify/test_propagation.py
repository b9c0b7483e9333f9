import copy
import time

import numpy as np
import pytest
import torch
from networks import linear
from small_nets import NETS, SHAPE, Net, images, outputs, small_net
from torch import nn

import sapper
from sapper.certify import Crown, Intervals, WongKolter
from sapper.certify.deep import margin_bounds
from sapper.certify.propagation import SCHEMES, Enclosure
from sapper.certify.region import Box, Differences
from sapper.models.deep.reader import read_module
from sapper.problem.projection import Moves, best_step

RADII = {"linf": 0.03, "l2": 0.2, "l1": 0.6}
DUAL = {"l1": np.inf, "l2": 2, "linf": 1}


def random_moves(norm, x, seed):
    draw = torch.rand(3, x.shape[1], generator=torch.Generator().manual_seed(seed))
    mutable = draw[2] > 0.2
    return Moves(norm, 0.5 + draw[0], 0.5 + draw[1], x * mutable, (1 - x) * mutable)


def inner_values(graph, points):
    values, inners = [points], []
    for layer in graph.layers:
        inners.append(layer.inner(values))
        values.append(layer.activation.value(inners[-1]))
    return inners


@pytest.mark.parametrize("name", NETS)
def test_differences_get_the_bounds_of_their_weights(name):
    graph, x = read_module(small_net(name, 0), images(1)).changed(torch.Tensor.detach), images(2).flatten(1)
    pairs = Differences(torch.tensor([[0, 1, 2], [2, 0, 0]]), torch.tensor([[1, 1, 0], [1, 2, 1]]))
    weights = torch.eye(3)[pairs.plus] - torch.eye(3)[pairs.minus]
    for scheme in SCHEMES.values():
        enclosure = Enclosure(graph, Box.within(x, random_moves("linf", x, 0), 0.03), scheme)
        torch.testing.assert_close(enclosure.greatest(pairs), enclosure.greatest(weights))


def test_an_overflow_in_a_third_output_spoils_a_difference():
    ends = torch.tensor([[1.0, 2, np.inf], [1, 2, 3]])
    found = Differences(torch.tensor([[0], [0]]), torch.tensor([[1], [1]])).of(ends, ends)
    assert found[0].isnan()
    assert found[1] == -1


@pytest.mark.parametrize("norm", RADII)
@pytest.mark.parametrize("name", NETS)
def test_no_attack_leaves_any_units_range(name, norm):
    seed = len(name) + len(norm)
    x = images(2, seed).flatten(1)
    graph, moves = (
        read_module(small_net(name, seed), images(1)).changed(torch.Tensor.detach),
        random_moves(norm, x, seed),
    )
    found = [Enclosure(graph, Box.within(x, moves, RADII[norm]), scheme) for scheme in SCHEMES.values()]
    sums = torch.randn(2, 4, 3, generator=torch.Generator().manual_seed(seed))
    found.append(Enclosure(graph, found[0].region))
    found[-1].lean(images(2).flatten(1) - x)
    tops = [enclosure.greatest(sums) for enclosure in found]
    rows, rng = torch.arange(2).repeat(150), np.random.default_rng(seed)
    aims, points = torch.tensor(rng.integers(sum(graph.sizes[1:]), size=300)), x[rows]
    aims[:24], signs = -1 - torch.arange(24) % 3, torch.tensor(rng.choice([-1, 1], 300))
    for _ in range(3):  # each point pushes one unit up or down
        units = torch.hstack(inner_values(graph, points.requires_grad_()))
        (gradient,) = torch.autograd.grad((signs * units[torch.arange(300), aims]).sum(), points)
        points = x[rows] + best_step(moves.take(rows), gradient, RADII[norm])
        inners = inner_values(graph, points)
        for enclosure, top in zip(found, tops):
            assert ((sums[rows] @ inners[-1][:, :, None])[..., 0] <= top[rows]).all()
            for layer, inner in zip(enclosure.layers, inners):
                assert ((layer.low[rows] <= inner) & (inner <= layer.high[rows])).all()


@pytest.mark.parametrize("norm", RADII)
@pytest.mark.parametrize("name", ["convolutions", "padded", "residual", "max pool"])
def test_windows_give_the_bounds_of_the_whole_network(name, norm, monkeypatch):
    x = images(3).flatten(1).double()
    graph = read_module(small_net(name).double(), images(1).double())
    box = Box.within(x, Moves(norm, x[0] + 1, x[1] + 1, x, 1 - x), 3 * RADII[norm])
    scheme = SCHEMES["wong-kolter" if name == "padded" else "crown"]
    local = Enclosure(graph, box, scheme)
    assert any(graph.memo.values())
    monkeypatch.setattr(Enclosure, "_windows", lambda *_: None)
    for ours, whole in zip(local.layers, Enclosure(graph, box, scheme).layers):
        torch.testing.assert_close((ours.low, ours.high), (whole.low, whole.high))


def test_wong_and_kolters_dual_as_printed():
    net, x, radius = small_net("dense").double(), images(1).double(), 0.05
    affine = [(part.weight, part.bias) for part in net if isinstance(part, nn.Linear)]

    def least(c, ranges):
        nu, total = -c, 0
        for k in range(len(ranges), -1, -1):
            total, nu = total - nu @ affine[k][1], nu @ affine[k][0]
            if k:
                low, high = ranges[k - 1]
                nu = nu * high.relu() / (high.relu() + (-low).relu())
                total = total + nu.relu() @ (low * ((low < 0) & (high > 0)))
        return total - nu @ x.flatten() - radius * nu.abs().sum(1)

    ranges, eye = [], torch.eye(8).double()
    for _ in range(2):
        ranges.append((least(eye, ranges), -least(-eye, ranges)))
    ours = margin_bounds(net, x, torch.tensor([1]), radius, method="wong-kolter")
    torch.testing.assert_close(ours[0], least(eye[1, :3] - eye[:3, :3], ranges))


@pytest.mark.parametrize("method", [*SCHEMES, "crown-intervals"])
@pytest.mark.parametrize(("name", "norm"), [("residual", "linf"), ("smooth", "l2"), ("max pool", "l1")])
def test_margin_bounds_have_the_gradients_of_finite_differences(method, name, norm):
    net, x, y = small_net(name).double(), images(2).double(), torch.tensor([0, 2])

    def total(module):
        return margin_bounds(module, x, y, RADII[norm], norm=norm, bounds=(0, 1), method=method).sum()

    moved, generator = copy.deepcopy(net), torch.Generator().manual_seed(0)
    steps = [1e-8 * torch.randn(p.shape, generator=generator).double() for p in net.parameters()]
    for parameter, step in zip(moved.parameters(), steps):
        parameter.data += step
    gradients = torch.autograd.grad(total(net), list(net.parameters()))
    expected = sum((gradient * step).sum() for gradient, step in zip(gradients, steps))
    torch.testing.assert_close(total(moved) - total(net), expected, rtol=1e-3, atol=1e-12)


def test_the_gradients_of_margin_bounds_repeat_on_several_threads():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net, x, y = nn.Linear(256, 10), torch.rand(512, 256), torch.randint(10, (512,))
    threads, found = torch.get_num_threads(), set()
    torch.set_num_threads(2)
    try:
        for _ in range(6):
            loss = nn.functional.cross_entropy(-margin_bounds(net, x, y, 0.05, method="intervals"), y)
            found.add(torch.autograd.grad(loss, net.weight)[0].numpy().tobytes())
    finally:
        torch.set_num_threads(threads)
    assert len(found) == 1


@pytest.mark.parametrize("form", [list, np.array])
def test_margin_bounds_take_labels_that_are_no_tensor(form):
    net, x = small_net("residual"), images(2)
    assert margin_bounds(net, x, form([0, 2]), 0.03).equal(margin_bounds(net, x, torch.tensor([0, 2]), 0.03))


def line(weights, bias, *after, dtype=torch.float32):
    layer = nn.Linear(len(weights[0]), len(weights))
    layer.load_state_dict({"weight": torch.tensor(weights), "bias": torch.tensor(bias)})
    return nn.Sequential(layer, *after).to(dtype)


@pytest.mark.parametrize("norm", DUAL)
@pytest.mark.parametrize("after", [(), (nn.Sigmoid(),)])
def test_a_linear_module_gets_its_closed_form(norm, after):
    net, X = line([[2.0, -1.0, 0.5]], [0.25], *after), np.float32([[1, 0, 1], [-1, 2, 0]])
    result = sapper.audit(net, X, None, sapper.Threat(norm, immutable=[2]), methods=[Crown()])
    exact = np.array([2.75, 3.75]) / np.linalg.norm([2, 1], DUAL[norm])
    assert (result.lower <= exact).all()
    np.testing.assert_allclose(result.lower, exact, rtol=1e-3)


@pytest.mark.parametrize("method", [Intervals(), WongKolter(), Crown()])
@pytest.mark.parametrize(
    ("threat", "exact"),
    [
        ({}, 0.5),
        ({"target": [2]}, 2.0),
        ({"row_targets": [2]}, 2.0),
        ({"margin": 0.25}, 0.75),
    ],
)
def test_goals(method, threat, exact):
    net, X = line([[0.0], [1.0], [2.0]], [0.0, -0.5, -2.5]), np.zeros((1, 1), np.float32)
    for budget, status in ((0.99 * exact, "certified"), (exact, "unknown")):
        found = sapper.audit(net, X, [0], sapper.Threat("linf", budget=budget, **threat), methods=[method])
        assert found.status[0] == status


def test_a_clamped_regression_has_finite_bounds():
    net, X = Net(lambda x: x.clamp(0.5, 0.75)), np.float32([[0.6]])
    for deviation, status in ((0.16, "certified"), (0.14, "unknown")):
        threat = sapper.Threat("linf", budget=1, bounds=(0, 1), deviation=deviation)
        assert sapper.audit(net, X, None, threat, methods=[Crown()]).status[0] == status


@pytest.mark.parametrize(
    ("forward", "dtype", "row", "budget", "evasion"),
    [
        (lambda x: (x + 1e4) - 1e4 - 1e-4, torch.float32, 0.0006, 0.0002, 0.00045),
        (lambda x: torch.cat([0 * x, 1e-8 * x], 1).softmax(1), torch.float32, 20.0, 19.0, 1.0),
        (lambda x: x.half().float() - 1.0002, torch.float32, 1.001, 0.0006, 1.00045),
        (lambda x: x * 1e30 * 1e8 * 0 + 2.5, torch.float32, 1.0, 4.0, 5.0),
        (lambda x: x * 1e-30 * 1e-15 * 1e30, torch.float32, 2.0, 1.9, 0.1),
        (lambda x: x * 1e-20 * 1e-30, torch.float32, 1e30, 3e30, -1e30),
    ],
)
def test_an_evasion_by_rounding_alone_is_not_certified(forward, dtype, row, budget, evasion):
    net = Net(forward)
    before, after = (net(torch.tensor([[value]], dtype=dtype))[0] for value in (row, evasion))
    assert (before.argmax() != after.argmax()) if len(before) > 1 else (before > 0) != (after > 0)
    found = sapper.audit(
        net, np.float32([[row]]), None, sapper.Threat("linf", budget=budget), methods=[Crown()]
    )
    assert found.status[0] == "unknown"


@pytest.mark.parametrize("norm", ["l0", "l1", "l2", "linf"])
def test_steps_on_a_module_against_every_point(norm):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        net = nn.Sequential(nn.Linear(3, 9), nn.ReLU(), nn.Linear(9, 9), nn.ReLU(), nn.Linear(9, 40))
    grid = torch.cartesian_prod(*[torch.arange(-4.0, 5)] * 3)
    labels, X = outputs(net, grid).argmax(1), grid[::61]
    threat = sapper.Threat(norm, bounds=(-4, 4), integer=[0, 1, 2])
    lower = sapper.audit(net, X, None, threat, methods=[Crown()], time_limit=None).lower
    costs = torch.cdist(X.double(), grid.double(), p=float(norm[1:]))
    assert (lower <= costs.masked_fill(labels[::61, None] == labels, np.inf).amin(1).numpy()).all()
    assert (lower >= 0.999).all()


@pytest.mark.parametrize(
    "after", [lambda p: p.float(), lambda p: p.float() * 2, lambda p: p + torch.zeros(2)]
)
def test_a_sigmoid_that_rounds_to_a_tie_before_a_wider_type_is_not_certified(after):
    net = Net(lambda x, line: after(line(x).sigmoid()), linear([[1], [0]], [4, 10])).bfloat16()
    assert net(torch.tensor([[0], [3]]).bfloat16()).argmax(1).tolist() == [1, 0]
    result = sapper.audit(net, torch.zeros(1, 1), [1], sapper.Threat("linf", 3), methods=[Crown()])
    assert result.status[0] == "unknown"


def test_the_second_of_two_probabilities_is_read_as_their_softmax():
    net = Net(lambda x: torch.cat([1 - x, x], 1).softmax(1)[:, 1])
    result = sapper.audit(net, torch.tensor([[2.0], [-2.0]]), [1, 0], methods=[Crown()], time_limit=None)
    assert (result.lower <= [1.5, 2.5]).all()
    assert (result.lower > [1.45, 2.4]).all()


def test_an_unsupported_operation_is_named_and_leaves_rows_unknown():
    net = nn.Sequential(nn.Flatten(), nn.GELU(), small_net("dense"))
    result = sapper.audit(net, images(3), None, sapper.Threat("linf", budget=1e-6))
    assert (result.status == "unknown").all()
    with pytest.raises(sapper.InputError, match="gelu"):
        sapper.audit(net, images(3), None, sapper.Threat(), methods=[Crown()])
    assert "gelu" in str(result.plan)


@pytest.mark.parametrize("other", [lambda x: 2 * x, lambda x: x.clamp(max=2)])
def test_a_module_that_was_misread_gets_no_proof(other):
    net = Net(lambda x, line: line((x if len(x) == 3 else other(x)).flatten(1)), nn.Linear(72, 3))
    with pytest.raises(sapper.InputError, match="do not reproduce"):
        sapper.audit(net, images(4), None, sapper.Threat(), methods=[Crown()])


@pytest.mark.parametrize(("dtype", "reaches"), [(torch.float16, 0.8), (torch.float64, 0.9999)])
def test_the_allowance_for_rounding_follows_the_modules_precision(dtype, reaches):
    net = line([[2.0, -1.0]], [0.25], dtype=dtype)
    lower = sapper.audit(
        net, torch.ones(1, 2, dtype=dtype), None, sapper.Threat("linf"), methods=[Crown()]
    ).lower
    assert reaches < lower[0] / (1.25 / 3) < 1 - 4 * torch.finfo(dtype).eps


def test_a_module_in_training_mode_is_certified_by_default_and_left_alone():
    net, threat = small_net("residual").train(), sapper.Threat("linf", budget=1e-4, bounds=(0, 1))
    before = copy.deepcopy(net.state_dict())
    assert (sapper.audit(net, images(4), None, threat, time_limit=None).status == "certified").all()
    assert net.training
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


def test_past_the_deadline_intervals_remain():
    graph, x = read_module(small_net("dense"), torch.zeros(1, *SHAPE)), images(2).flatten(1)
    box = Box(x, 0.1 + 0 * x, 0.1 + 0 * x)
    late, plain = (
        Enclosure(graph, box, deadline=time.perf_counter()),
        Enclosure(graph, box, SCHEMES["intervals"]),
    )
    torch.testing.assert_close(late.boxes, plain.boxes)
