"""The transformer one layer at a time, as `convert` and `eval` run it."""

import numpy as np
import pytest

import tiny_models
from citric_rs import _core


@pytest.mark.parametrize("failure", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("failing_product", range(4))
def test_an_exception_in_a_product_comes_out_alone(failure, failing_product, tmp_path, capfd):
    folder = tiny_models.shared_build("llama").save(tmp_path / "model")
    runner = _core.LayerRunner(_core.Checkpoint(folder), cache_dir=tmp_path, threads=2)
    products = []

    def multiply(matrices, inputs):
        products.append(matrices)
        if len(products) > failing_product:
            raise failure
        return [np.ascontiguousarray(inputs @ it.read().T) for it in matrices]

    stream = runner.embed([tiny_models.tokens(20)] * 3, multiply)
    capfd.readouterr()
    with pytest.raises(failure):
        runner.advance(stream, multiply)
    assert len(products) == failing_product + 1 and capfd.readouterr().err == ""
