"""How far logits, [token][vocabulary], lie from a reference. Each measure gives a number per token."""

import numpy as np

# Prose, code and digits, for the models that know language.
PASSAGE = """The tide goes out twice a day, and each time it leaves water behind in the hollows of the rocks. \
Animals that live in these pools must bear sudden changes of heat and salt, and the birds that come to feed on them. \
In 1937 a survey of the northern shore counted 412 kinds in a single pool, no wider than a kitchen table.

def mean_depth(pools):
    total = sum(pool.depth for pool in pools)
    return total / len(pools)

Question: Why does the water in a small pool become saltier in summer?
Answer: Because the sun evaporates the water, while the salt stays behind until the tide returns."""


def relative_error(logits, reference):
    """The RMS difference over the reference's spread. A shift of all logits means nothing, and does not count."""
    return (logits - reference).std(axis=1) / reference.std(axis=1)


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def kl_divergence(logits, reference):
    expected = log_softmax(reference)
    return (np.exp(expected) * (expected - log_softmax(logits))).sum(axis=1)
