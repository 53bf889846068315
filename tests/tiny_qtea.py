"""Layers as QTEA's checkpoints hold them."""

import torch

import tiny_models


def layer_of(weight, salient=128):
    """A layer of a checkpoint that resembles `weight`, and what it stands for."""
    (rows, cols), size = weight.shape, weight.std()
    trits = weight.sign() * (weight.abs() > 0.6 * size)
    alpha = size * (1 + torch.rand(cols // 128, rows).T / 2)  # Not contiguous.
    beta, v = size * torch.randn(rows, cols // 128) / 10, 0.75 + torch.rand(cols) / 2
    columns = torch.randperm(cols)[:salient].sort().values
    values = (
        (torch.randn(salient, rows // 4) * 8 ** torch.randn(salient, 1))
        .clamp(-448, 448)
        .to(torch.float8_e4m3fn)
    )
    scales, places = (
        values.float().abs().amax(1).clamp(min=1e-3) / size,
        torch.randint(4, values.shape),
    )

    dense = alpha.repeat_interleave(128, 1) * v * trits + beta.repeat_interleave(128, 1)
    dense[4 * torch.arange(rows // 4) + places, columns[:, None]] += (
        values.float() / scales[:, None]
    )
    return dense, {
        "rows": rows,
        "cols": cols,
        "group_size": 128,
        "residual_group": 4,
        "ternary": tiny_models.trit5(trits.reshape(-1, 128), padding=1).reshape(rows, -1),
        "group_alpha": alpha,
        "group_beta": beta,
        "col_v": v,
        "salient_cols": columns.int(),
        "residual_value": values,
        "residual_index": (places.reshape(salient, -1, 4) << torch.arange(0, 8, 2)).sum(-1).byte(),
        "residual_scale": scales,
    }
