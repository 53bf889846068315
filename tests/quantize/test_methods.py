"""The quantisers, on one matrix."""

from functools import partial

import numpy as np
import pytest
import scipy.linalg
import torch

from citric_rs import _core
from citric_rs.quantize import qtea, ternary, trellis, uniform


def mixed(bits, *arguments):
    return trellis.quantise(_core.Workers(1), {"up": bits}, *arguments)


def problem(rows=48, cols=200):
    """Inputs that are correlated and of very different sizes."""
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(2000, 20)) @ rng.normal(size=(20, cols)) + rng.normal(
        size=(2000, cols)
    )
    inputs *= rng.lognormal(0, 0.7, cols)
    return rng.normal(size=(rows, cols)).astype("f4"), (inputs.T @ inputs).astype("f4")


def loss(dense, weights, hessian):
    return np.sum((dense - weights) @ hessian * (dense - weights))


@pytest.mark.parametrize(
    "method",
    [
        partial(uniform.quantise, 4),
        partial(mixed, 3),
        partial(ternary.quantise, {"up": ()}),
        partial(ternary.quantise, {"up": (128, 64)}),
    ],
)
def test_knowing_the_inputs_cuts_the_error_of_the_outputs(method):
    weights, hessian = problem()
    informed, blind = (
        method(["up"], [weights], it)[0].dense for it in (hessian, np.eye(200, dtype="f4"))
    )
    assert loss(informed, weights, hessian) < 0.3 * loss(blind, weights, hessian)


@pytest.mark.parametrize(
    "method",
    [
        partial(uniform.quantise, 4),
        partial(uniform.quantise, 8),
        partial(mixed, 4),
        partial(ternary.quantise, {"up": (64,)}),
    ],
)
def test_rows_and_columns_of_zeros_do_no_harm(method):
    weights, hessian = problem()
    weights[3] = weights[:, 32:64] = 0
    dense = method(["up"], [weights], hessian)[0].dense
    assert not dense[3].any()
    assert loss(dense, weights, hessian) < 0.1 * loss(0, weights, hessian)


@pytest.mark.parametrize(("bits", "distortion"), trellis.DISTORTIONS.items())
def test_heavy_tails_cost_trellis_codes_nothing(bits, distortion):
    weights = np.random.default_rng(0).standard_t(4, (200, 512)).astype("f4")
    found = mixed(bits, ["up"], [weights], np.eye(512, dtype="f4"))[0]
    error = np.sum((found.dense - weights) ** 2) / np.sum(weights**2)
    assert error == pytest.approx(distortion, rel=0.1)
    assert sum(it.nbytes for it in found.tensors.values()) == trellis.stored_bytes((200, 512), bits)


def test_inputs_that_are_almost_all_dead_can_be_rotated():
    weights, energies = problem(cols=256)[0], np.full(256, 1e-9, "f4")
    energies[[3, 77]] = 1e3
    dense = mixed(3, ["up"], [weights], np.diag(energies))[0].dense
    assert loss(dense, weights, np.diag(energies)) < 1e-3 * loss(0, weights, np.diag(energies))


def test_products_in_bytes_are_within_a_percent_of_floats():
    workers, rng = _core.Workers(2), np.random.default_rng(0)
    values = (1e-9 * rng.normal(size=(300, 77))).astype("f4")
    assert np.array_equal(workers.transpose(values), values.T)
    expected, sums = values @ values.T, np.zeros((300, 300), "f4")
    matrix = workers.to_bytes(values)
    for _ in range(2):
        matrix.add_to(values, sums, lower=True)
    for found in (matrix.apply(values), sums / 2):
        assert np.abs(np.tril(found - expected)).sum() < 0.01 * np.abs(np.tril(expected)).sum()


def published_qtea(w, h):
    """The algorithm step by step, in doubles."""
    w, h = w.astype(float), h.astype(float)
    rows, cols = w.shape
    alpha, beta = np.empty((2, rows, -(-cols // 128)))
    for row, group in np.ndindex(alpha.shape):
        values = w[row, 128 * group :][:128]
        c = values - values.mean()
        t = np.sign(c) * (abs(c) > 0.96 * abs(c).mean())
        slope, shift = np.polyfit(t, c, 1)
        alpha[row, group], beta[row, group] = abs(slope), values.mean() + shift

    def damped(m):
        return m + 0.007 * m.diagonal().mean() * np.eye(len(m))

    salient, rest = np.split(np.argsort(-((w * h.diagonal()) ** 2).max(axis=0)), [128])
    order = [*salient, *rest[scipy.linalg.ldl(damped(h[np.ix_(rest, rest)]))[2]]]
    u = np.linalg.cholesky(np.linalg.inv(damped(h[np.ix_(order, order)]))).T
    w, result = w[:, order], np.empty_like(w)
    for j, col in enumerate(order):
        a, b, start = alpha[:, col // 128], beta[:, col // 128], j // 128 * 128
        c = w[:, j] - b
        t = np.sign(c) * (abs(c) > a / 2)
        for _ in range(2):
            v = max(0.01, abs(c)[t != 0].mean() / a.mean())
            t = np.sign(c) * (abs(c) >= a * v / 2)
        q = a * v * t + b
        if j < 128:
            kept = abs(w[:, j] - q).reshape(-1, 4).argmax(axis=1) + np.arange(0, rows, 4)
            scale = 448 / abs(w[kept, j] - q[kept]).max()
            q[kept] += (
                torch.tensor((w[kept, j] - q[kept]) * scale)
                .to(torch.float8_e4m3fn)
                .double()
                .numpy()
                / scale
            )
        kappa = np.clip(u[j, j] / u.diagonal()[start : start + 128].mean(), 0.3, 3)
        decay = np.where(
            np.arange(j + 1, cols) < start + 128, np.exp(-kappa * (j - start) / 128), 1
        )
        w[:, j + 1 :] -= np.outer((w[:, j] - q) / u[j, j], decay * u[j, j + 1 :])
        result[:, col] = q
    return result


def test_qtea_follows_the_published_algorithm():
    weights, hessian = problem(rows=16, cols=300)
    np.testing.assert_allclose(
        qtea.quantise(weights, hessian).dense, published_qtea(weights, hessian), atol=5e-3
    )
