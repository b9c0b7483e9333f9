"""Blend a harmless text into normal traffic, past a byte-frequency centroid and a Bloom filter of n-grams."""

from functools import partial

import numpy as np
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import sapper
from sapper.attacks.blending import Blending, decode
from sapper.detectors import CentroidDetector, NGramDetector

WORDS = b"please find the quarterly report and budget for next week in our shared folder by july".split()
PAYLOAD = b"HARMLESS TEST MARKER 0123456789 " * 6

rng = np.random.default_rng(0)
normal = [b" ".join(rng.choice(WORDS, 100)) for _ in range(100)]


def frequencies(packets, n):
    """The share of each n-gram. Pairs of bytes share 4,093 columns."""
    width, rows = min(256**n, 4093), []
    for packet in packets:
        codes = np.frombuffer(packet, np.uint8).astype(int)
        grams = codes if n == 1 else 256 * codes[:-1] + codes[1:]
        rows.append(np.bincount(grams % width, minlength=width) / len(grams))
    return np.array(rows)


detectors = {
    n: make_pipeline(FunctionTransformer(partial(frequencies, n=n)), CentroidDetector()) for n in (1, 2)
} | {4: NGramDetector(4, threshold=0.1)}

for n, detector in detectors.items():
    threat = Blending(normal, n, block=128).threat(access="scores")
    result = sapper.audit(detector.fit(normal), [PAYLOAD], [-1], threat, time_limit=None)
    packet = result.adversarial[0]
    assert detector.predict([packet])[0] == 1
    assert decode(packet) == PAYLOAD
    steps = result.changes()["feature"].value_counts(sort=False).to_dict()
    print(
        f"{n}-grams: {len(PAYLOAD)} bytes pass as {len(packet)}, after {steps} and {result.queries[0]} queries"
    )
