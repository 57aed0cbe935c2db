"""One call on unpacked weights, with the arguments of vLLM's `xpu_fused_moe`."""

from enum import Enum
from typing import NamedTuple

from . import _native
from ._arrays import Tensor, borrow, dense, integers, optional, refuse_gradient
from ._calls import ExpertsCall
from ._in_place import InPlaceCall
from ._options import Options, usual_threads
from ._spec import Matrix, Spec, activation_name, count, slots
from ._tracing import is_tracing

# For each flag: the bits of a code, whether it is a float, and the types that hold it.
_CODES = {
    "is_fp8": (8, True, ("F8_E4M3", "F8_E5M2", "U8")),
    "is_block_fp8": (8, True, ("F8_E4M3", "F8_E5M2", "U8")),
    "is_int4": (4, False, ("U8", "I8")),
    "is_mxfp4": (4, True, ("U8", "I8")),
}
# The calls for the settings and shapes that have come so far. They hold nothing of any weight.
_IN_PLACE: dict[object, InPlaceCall] = {}
_MOST_REMEMBERED = 256


class _Layer(NamedTuple):
    """What the arguments say of a layer, apart from its tensors."""

    top_k: int
    activation: str
    clamp: float | None
    situ: tuple[float | None, float | None]
    experts: int
    rank: int
    ranks: int
    expert_map: tuple[int | None, ...] | None

    def spec(self, hidden: int, width: int) -> Spec:
        parameters = {key: it for key, it in zip(("beta", "linear_beta"), self.situ, strict=True) if it is not None}
        spec = Spec(self.top_k, hidden, width, self.activation, parameters, self.clamp)
        if self.expert_map is not None:
            spec.expert_map = list(self.expert_map)
        elif self.rank >= self.ranks or self.ranks * self.experts > 2**16:
            raise ValueError(
                f"ep_rank: expected a rank below ep_size {self.ranks}, and at most 65536 experts, found {self.rank}"
            )
        else:
            ids = range(self.ranks * self.experts)
            spec.expert_map = [id % self.experts if id // self.experts == self.rank else None for id in ids]
        return spec


def fused_moe(
    hidden_states: Tensor,
    w13: Tensor,
    w13_scales: Tensor | None,
    w13_bias: Tensor | None,
    w2: Tensor,
    w2_scales: Tensor | None,
    w2_bias: Tensor | None,
    topk_weights: Tensor,
    topk_ids: Tensor,
    n_experts_per_token: int,
    activation: str | Enum,
    num_experts: int,
    ep_rank: int = 0,
    ep_size: int = 1,
    expert_map: Tensor | None = None,
    output: Tensor | None = None,
    is_fp8: bool = False,
    is_int4: bool = False,
    is_mxfp4: bool = False,
    is_mxfp8: bool = False,
    is_block_fp8: bool = False,
    gemm1_clamp_limit: float | None = None,
    *,
    activation_situ_beta: float | None = None,
    activation_situ_linear_beta: float | None = None,
) -> Tensor:
    """Return this rank's share of the experts' weighted sum, [T, H].

    Float weights are read where they lie. Quantized experts are packed afresh on every call, which takes far longer
    than running them, so for repeated calls on those use `Experts`. The weights are never changed or kept.

    Float and FP8 weights are `w13` [E, H, 2I] and `w2` [E, I, H]; int4 and MXFP4 are [E, 2I, H/2] and [E, H, I/2].
    Gate is the first half, except that swigluoai interleaves and relu2_no_mul has none. `num_experts` counts local
    experts and ids are global: rank r has those from r * num_experts on, unless `expert_map` gives each one's local
    index or -1. MXFP8 and e5m2 are refused.
    """
    if is_mxfp8:
        raise ValueError("is_mxfp8: MXFP8 is not supported")
    given = {
        "is_fp8": is_fp8 and not is_block_fp8,
        "is_block_fp8": is_block_fp8,
        "is_int4": is_int4,
        "is_mxfp4": is_mxfp4,
    }
    flags = [flag for flag, value in given.items() if value]
    if len(flags) > 1:
        raise ValueError(f"expected one format, found {' and '.join(flags)}")
    bits, is_float, dtypes = _CODES[flags[0]] if flags else (16, True, ("BF16", "F16", "F32"))
    refuse_gradient("w13", w13)
    refuse_gradient("w2", w2)
    refuse_gradient("w13_bias", w13_bias)
    refuse_gradient("w2_bias", w2_bias)
    if is_tracing():
        from ._operators import torch

        refuse_gradient("hidden_states", hidden_states)
        refuse_gradient("topk_weights", topk_weights)
        result = torch.ops.moe_cpu.fused_moe(
            [hidden_states, w13, w13_scales, w13_bias, w2, w2_scales, w2_bias, topk_weights, topk_ids, expert_map],
            [n_experts_per_token, num_experts, ep_rank, ep_size],
            activation_name(activation),
            [is_fp8, is_int4, is_mxfp4, is_mxfp8, is_block_fp8],
            hidden_states.dtype if output is None else output.dtype,
            gemm1_clamp_limit,
            activation_situ_beta,
            activation_situ_linear_beta,
        )
        return result if output is None else output.copy_(result)

    name = activation_name(activation).lower()
    situ = activation_situ_beta, activation_situ_linear_beta
    placement = count("num_experts", num_experts), count("ep_rank", ep_rank), count("ep_size", ep_size)
    placed = None if expert_map is None else tuple(slots("expert_map", expert_map))
    layer = _Layer(count("top_k", n_experts_per_token), name, gemm1_clamp_limit, situ, *placement, placed)
    tensors = w13, w2, w13_bias, w2_bias
    is_plain = not flags and w13_scales is None and w2_scales is None
    # Shapes and types that have been checked once need no second look.
    seen = (layer, _outline(hidden_states)[1:], _outline(w13), _outline(w2), usual_threads())
    if is_plain and (call := _IN_PLACE.get(seen)):
        return call(tensors, hidden_states, topk_ids, topk_weights, output)

    def matrix(name: str, weight: Tensor, scales: Tensor | None, bias: Tensor | None) -> Matrix:
        array = borrow(name, weight)
        if array.dtype not in dtypes:
            reason = f"with {flags[0]}" if flags else "without a format flag"
            raise TypeError(f"{name}: expected {' or '.join(dtypes)} {reason}, found {array.dtype}")
        extras = [optional(f"{name}_scales", scales), None, None, optional(f"{name}_bias", bias)]
        return Matrix(array, extras, bits > 4, block=(128, 128) if is_block_fp8 else None, code=(bits, is_float))

    first, down = matrix("w13", w13, w13_scales, w13_bias), matrix("w2", w2, w2_scales, w2_bias)
    hidden = dense("hidden_states", hidden_states).shape
    if len(hidden) != 2:
        raise ValueError(f"hidden_states: expected shape [tokens, H], found {hidden}")
    width = _width(first.weight.shape, down.weight.shape, layer.experts, hidden[1], name, bits == 4)
    spec, order = layer.spec(hidden[1], width), {"swigluoai": "interleaved", "relu2_no_mul": "ungated"}.get(name)
    if is_plain:
        call = InPlaceCall(order or "halves", True, spec, ("w13", "w2", "w13_bias", "w2_bias"))
        if all(hasattr(it, "shape") for it in (hidden_states, w13, w2)):
            if len(_IN_PLACE) >= _MOST_REMEMBERED:
                _IN_PLACE.clear()
            _IN_PLACE[seen] = call
        return call(tensors, hidden_states, topk_ids, topk_weights, output)

    dense("topk_ids", topk_ids)  # Refuses what is no tensor.
    if hasattr(topk_ids, "reshape"):
        used = set(integers("topk_ids", topk_ids.reshape(-1)))
        spec.expert_map = [slot if id in used else None for id, slot in enumerate(spec.expert_map or [])]
    packed = ExpertsCall(_native.pack([first, down], order or "halves", spec, Options().resolve().quiet()))
    return packed.experts(hidden_states, topk_ids, topk_weights, output=output)


def _outline(tensor: Tensor) -> tuple[object, ...]:
    return *getattr(tensor, "shape", ()), getattr(tensor, "dtype", None)


def _width(w13: list[int], w2: list[int], experts: int, hidden: int, activation: str, packed: bool) -> int:
    """The expert width I, if both weights are in the expected orientation."""
    times, outputs = (1, "I") if activation == "relu2_no_mul" else (2, "2I")
    width = w13[1 if packed else 2] // times if len(w13) == 3 else 0
    if packed:
        names = f"[E, {outputs}, H/2] and w2 [E, H, I/2]"
        expected = [experts, times * width, hidden // 2], [experts, hidden, width // 2]
    else:
        names = f"[E, H, {outputs}] and w2 [E, I, H]"
        expected = [experts, hidden, times * width], [experts, width, hidden]
    if (w13, w2) != expected:
        raise ValueError(f"expected w13 {names} with E = {experts} and H = {hidden}, found {w13} and {w2}")
    return width
