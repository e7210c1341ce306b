"""What is traced in the place of torch's attention modules.

Their own forward methods end in one opaque call. These say the same in calls that a program can
run, and refuse what they do not cover. Tuning keeps the graph only if it beats the fast path.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _additive(mask: Tensor) -> Tensor:
    if mask.dtype is not torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=torch.float32).masked_fill(mask, -math.inf)


def _merged(mask: Any, padding: Any, batch: int, heads: int, sizes: Any) -> Tensor | None:
    """For the scores of all heads. `sizes` are the counts of queries and of keys."""
    if mask is not None:
        assert mask.shape in (sizes, (batch * heads, *sizes))
        mask = _additive(mask) if mask.dim() == 2 else _additive(mask).unflatten(0, (batch, heads))
    if padding is None:
        return mask
    assert padding.shape == (batch, sizes[1])
    padding = _additive(padding)[:, None, None]
    return padding if mask is None else mask + padding


def _takes_fast_path(self: Any, query: Tensor, key: Tensor, value: Tensor, *masks: Any) -> bool:
    plain = self.batch_first and self._qkv_same_embed_dim and self.in_proj_bias is not None
    additive = any(it is not None and it.is_floating_point() for it in masks)
    own = query is key and key is value and self.num_heads % 2 == 0
    return plain and own and not additive and torch.backends.mha.get_fastpath_enabled()


def _attend(
    self: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, padding: Any
) -> Tensor:
    assert not (self.training or self.add_zero_attn) and self.bias_k is None
    assert query.dim() == 3 and query.dtype is torch.float32 and not query.is_nested
    inputs = [it if self.batch_first else it.transpose(0, 1) for it in (query, key, value)]
    assert inputs[1].shape[:2] == inputs[2].shape[:2] and len(inputs[0]) == len(inputs[1])
    width, bias, heads = self.embed_dim, self.in_proj_bias, []
    sizes = (inputs[0].shape[1], inputs[1].shape[1])
    mask = _merged(mask, padding, inputs[0].shape[0], self.num_heads, sizes)
    for at, rows in enumerate((query, key, value)):
        part = slice(at * width, (at + 1) * width)
        if self._qkv_same_embed_dim:
            weight = self.in_proj_weight[part]
        else:
            weight = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)[at]
        made = F.linear(rows, weight, None if bias is None else bias[part])
        made = made.unflatten(2, (self.num_heads, self.head_dim))
        heads.append(made.transpose(1, 2) if self.batch_first else made.permute(1, 2, 0, 3))
    mixed = F.scaled_dot_product_attention(heads[0], heads[1], heads[2], mask)
    mixed = mixed.transpose(1, 2) if self.batch_first else mixed.permute(2, 0, 1, 3)
    return F.linear(mixed.flatten(2), self.out_proj.weight, self.out_proj.bias)


def _multihead_attention(
    self: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Any = None,
    need_weights: bool = True,
    attn_mask: Any = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, None]:
    assert not (need_weights or is_causal)  # with that hint, stock may ignore the mask
    result = _attend(self, query, key, value, attn_mask, key_padding_mask)
    fast = _takes_fast_path(self, query, key, value, attn_mask, key_padding_mask)
    if self.batch_first and not fast:  # stock's then lies by positions
        result = result.transpose(0, 1).contiguous().transpose(0, 1)
    return result, None


def _encoder_layer(
    self: Any,
    src: Tensor,
    src_mask: Any = None,
    src_key_padding_mask: Any = None,
    is_causal: bool = False,
) -> Tensor:
    # The fast path reads these parts' weights, and never calls them.
    parts = (self.self_attn, self.linear1, self.linear2, self.norm1, self.norm2)
    kinds = (nn.MultiheadAttention, nn.Linear, nn.Linear, nn.LayerNorm, nn.LayerNorm)
    assert type(self) is nn.TransformerEncoderLayer and tuple(map(type, parts)) == kinds
    assert not any(it.training for it in (self, self.dropout, self.dropout1, self.dropout2))
    assert src.is_contiguous() and not is_causal
    usual = (F.relu, nn.ReLU) if self.activation_relu_or_gelu == 1 else (F.gelu, nn.GELU)
    kind = type(self.activation) if isinstance(self.activation, nn.Module) else self.activation
    assert not self.activation_relu_or_gelu or kind in usual
    assert getattr(self.activation, "approximate", "none") == "none"

    if self.norm_first:
        x = src + self._sa_block(self.norm1(src), src_mask, src_key_padding_mask)
        return x + self._ff_block(self.norm2(x))
    x = self.norm1(src + self._sa_block(src, src_mask, src_key_padding_mask))
    return self.norm2(x + self._ff_block(x))


def _encoder(
    self: Any,
    src: Tensor,
    mask: Any = None,
    src_key_padding_mask: Any = None,
    is_causal: Any = None,
) -> Tensor:
    """With padding, stock may drop the padded positions and give zeros there."""
    assert not is_causal and (src_key_padding_mask is None or not self.use_nested_tensor)
    for layer in self.layers:
        assert type(layer) is nn.TransformerEncoderLayer  # stock gives others their masks otherwise
        src = layer(src, src_mask=mask, is_causal=False, src_key_padding_mask=src_key_padding_mask)
    return src if self.norm is None else self.norm(src)


# By the forward method that each stands for.
STAND_INS: dict[Any, Any] = {
    nn.MultiheadAttention.forward: _multihead_attention,
    nn.TransformerEncoderLayer.forward: _encoder_layer,
    nn.TransformerEncoder.forward: _encoder,
}
