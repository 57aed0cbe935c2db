"""Grouped top-k with the arguments of IPEX."""

from . import _native
from ._arrays import Tensor, borrow, dense, empty_routing, optional
from ._options import usual_threads
from ._spec import count
from ._tracing import is_tracing


def grouped_topk(
    hidden_states: Tensor,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    num_expert_group: int,
    topk_group: int,
    e_score_correction_bias: Tensor | None = None,
    routed_scaling_factor: Tensor | float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Route by DeepSeek-V3's rule, and return **ids first**: int32 ids and float32 weights, both [T, topk].

    Scores are the sigmoid of `gating_output`, [T, E] in float32, bfloat16 or float16, for any E. A group scores the
    sum of its two best biased scores, or its best score if there is no bias. Ties go to the lowest id. Only the length
    of `hidden_states` is looked at. Long batches run on PyTorch's threads if that has been imported.
    """
    is_traced = is_tracing()
    bias, settings = e_score_correction_bias, (renormalize, num_expert_group, topk_group, routed_scaling_factor)
    if not is_traced:
        result = _native.grouped_topk_of_plain(hidden_states, gating_output, topk, bias, settings, usual_threads)
        if result is not None:
            return result
    elif gating_output.shape[0] == hidden_states.shape[0]:
        from ._operators import torch

        factor = torch.as_tensor(routed_scaling_factor, dtype=torch.float32)
        rule = topk, bool(renormalize), num_expert_group, topk_group, bias, factor
        ids, weights = torch.ops.moe_cpu.grouped_topk(gating_output, *rule)
        return ids.detach(), weights.detach()
    logits = dense("gating_output", gating_output)
    if len(logits.shape) != 2 or logits.shape[0] != len(hidden_states):
        raise ValueError(f"gating_output: expected shape [{len(hidden_states)}, experts], found {logits.shape}")
    if not 1 <= count("topk", topk) <= logits.shape[1]:
        raise ValueError(f"topk: expected 1 to {logits.shape[1]}, found {topk}")
    try:
        scale = float(routed_scaling_factor.item() if hasattr(routed_scaling_factor, "item") else routed_scaling_factor)
    except (RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"routed_scaling_factor: expected one number, found {routed_scaling_factor!r}") from error
    ids, weights = empty_routing(gating_output, (logits.shape[0], topk))
    checked = bool(renormalize), count("num_expert_group", num_expert_group), count("topk_group", topk_group), scale
    results = borrow("ids", ids), borrow("weights", weights)
    _native.grouped_topk(logits, optional("e_score_correction_bias", bias), checked, usual_threads, *results)
    return ids, weights
