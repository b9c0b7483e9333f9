from collections import Counter
from itertools import combinations_with_replacement

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

import sapper
from sapper.attacks.blending import Blending, decode
from sapper.detectors import NGramDetector

WORDS = b"the quick brown fox jumps over a lazy dog and then sleeps in its warm den until noon".split()
NORMAL = [b" ".join(np.random.default_rng(k).choice(WORDS, 120)) for k in range(40)]
PAYLOADS = [b"MARKER-%d: HELLO, WORLD! " % k * 8 for k in range(2)]


def shares(samples, n=1):
    counts = Counter(sample[i : i + n] for sample in samples for i in range(len(sample) - n + 1))
    return Counter({gram: count / counts.total() for gram, count in counts.items()})


def distance(packet, profile, n=1, power=1):
    own = shares([packet], n)
    return sum(abs(own[gram] - profile[gram]) ** power for gram in own | profile)


def substituted(payload, table):
    return bytes(table[byte] for byte in payload)


@settings(max_examples=60)
@given(
    st.binary(max_size=60) | st.just(bytes(range(256))),
    st.lists(st.binary(min_size=4, max_size=40), min_size=1, max_size=3),
    st.integers(1, 4),
    st.integers(0, 400),
)
def test_any_payload_decodes_back(payload, normal, n, size):
    blending = Blending(normal, n)
    packet = blending.blend(payload, size)
    assert decode(packet) == payload
    assert len(packet) == max(size, 28 + 3 * len(set(payload)) + len(payload))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("power", [1, 2])
def test_the_table_is_the_best_assignment(seed, power):
    payload = bytes(np.random.default_rng(seed).geometric(0.1, 200).tolist())
    own, profile = shares([payload]), shares(NORMAL)
    p, q = (np.array([found[bytes([byte])] for byte in range(256)]) for found in (own, profile))
    costs = np.abs(p[:, None] - q) ** power
    body = substituted(payload, Blending(NORMAL).table(payload))
    assert distance(body, profile, power=power) == pytest.approx(costs[linear_sum_assignment(costs)].sum())


def test_padding_reaches_the_profile_at_the_length_of_the_closed_form():
    """Counts c need the length max(c / q), and then the padding holds length * q - c of each byte."""
    blending = Blending([b"aaaabbbccd"])
    assert Counter(blending.padding(b"dddcab", 24)) == dict(zip(b"abc", [12 - 1, 9 - 1, 6 - 1]))


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("size", range(1, 7))
def test_shorter_padding_is_the_best_of_its_length(size, power):
    normal, packet = [b"aaaaabbbccd"], b"dddxcab"
    every = (packet + bytes(padding) for padding in combinations_with_replacement(b"abcdx", size))
    best = min(distance(padded, shares(normal), power=power) for padded in every)
    found = packet + Blending(normal).padding(packet, size)
    assert distance(found, shares(normal), power=power) == pytest.approx(best)


def test_no_exchange_improves_a_table_for_pairs():
    payload, profile = PAYLOADS[0], shares(NORMAL, 2)
    table = Blending(NORMAL, 2).table(payload)
    reached = distance(substituted(payload, table), profile, 2)
    assert reached < distance(substituted(payload, Blending(NORMAL).table(payload)), profile, 2) - 0.1
    for old in table:
        for new in set(b"".join(NORMAL[:3])):
            other = {k: table[old] if v == new else v for k, v in table.items()} | {old: new}
            assert distance(substituted(payload, other), profile, 2) >= reached - 1e-9


def centroid(n, radius):
    profile = shares(NORMAL, n)
    return lambda packets: [-1 if distance(packet, profile, n) > radius else 1 for packet in packets]


@pytest.mark.parametrize(("n", "kind"), [(1, "centroid"), (2, "centroid"), (3, "filter"), (5, "filter")])
def test_an_audit_finds_the_least_padding_that_evades(n, kind):
    model = centroid(n, 0.15 * n) if kind == "centroid" else NGramDetector(n, bits=2**18).fit(NORMAL)
    predict, blending = getattr(model, "predict", model), Blending(NORMAL, n, block=400)
    assert set(predict(NORMAL[:3])) == {1}
    result = sapper.audit(model, PAYLOADS, [-1, -1], blending.threat(target=[1]), time_limit=None)
    assert set(result.status) == {"evaded"}
    for payload, witness, cost in zip(PAYLOADS, result.adversarial, result.upper):
        assert decode(witness) == payload
        packets = [blending.substitute(payload)]
        while predict(packets[-1:])[0] == -1:
            packets.append(blending.pad(packets[-1]))
        assert (witness, cost) == (packets[-1], len(packets))


def test_bad_input():
    packet = Blending(NORMAL).encode(b"hello")
    for call, message in [
        (lambda: decode(packet[:-1]), "not a whole blended packet"),
        (lambda: decode(NORMAL[0]), "not a whole blended packet"),
        (lambda: Blending(["text"]), "row 0: expected bytes"),
        (lambda: Blending([b"a"], 2), "no sample of 2 bytes"),
        (lambda: Blending(NORMAL, 8), "from 1 to 7"),
        (lambda: Blending(NORMAL).blend("text"), "payload: expected bytes"),
        (lambda: sapper.audit(lambda t: [0], ["text"], [0], Blending(NORMAL).threat()), "expected bytes"),
    ]:
        with pytest.raises(sapper.InputError, match=message):
            call()
