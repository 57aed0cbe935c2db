"""Weight export, against the checkpoint's own tensors."""

import os
import signal

import pytest
import torch
from kt_reference import EXPORTED, host_tensors
from moe_cpu.kt import KTMoEWrapper
from reference import checkpoint
from safetensors.torch import load_file, save_file
from test_kt import eventually, reconfigure

PLACES = torch.tensor([2, 0, 1])
MARGIN = 0xA5


def loaded(folder, method, hidden=128, width=64, parts=2, mask=None, **options):
    layer = KTMoEWrapper(0, 3, 2, hidden, width, mask, 2, parts, folder, 8, method=method, **options)
    layer.load_weights(PLACES)
    return layer


def expected(folder, method, expert, ranks):
    return host_tensors(load_file(folder / "model.safetensors"), EXPORTED[method], 0, int(PLACES[expert]), ranks)


class Buffers:
    """Each has a margin on both sides, which must stay as it is."""

    def __init__(self, wanted, margin=64):
        self.wanted, self.margin = wanted, margin
        self.own = [[torch.full([it.nbytes + 2 * margin], MARGIN, dtype=torch.uint8) for it in rank] for rank in wanted]
        self.addresses = [[rank[at].data_ptr() + margin for rank in self.own] for at in range(4)]

    def are_right(self):
        margin = torch.full([self.margin], MARGIN, dtype=torch.uint8)
        pairs = zip(sum(self.own, []), sum(self.wanted, []), strict=True)
        return all(own.equal(torch.cat([margin, it.flatten().view(torch.uint8), margin])) for own, it in pairs)


def check(layer, folder, expert, ranks, margin=64):
    buffers = Buffers(expected(folder, layer.method, expert, ranks), margin)
    layer.submit_write_weight_scale_to_buffer(ranks, expert, *buffers.addresses)
    layer.sync_write_weight_scale_to_buffer()
    assert buffers.are_right(), (ranks, expert)


@pytest.mark.parametrize("method", EXPORTED)
def test_codes_and_scales_are_the_checkpoints_for_each_count_of_ranks_and_parts(tmp_path, method):
    # The hidden size ends within a panel and within a line, where the format allows.
    hidden = {"BF16": 202, "FP8": 200, "FP8_PERCHANNEL": 204, "NVFP4": 208}.get(method, 224)
    # A rank's share of the width ends within a step, likewise.
    width = 8 * {"BF16": 22, "FP8": 128, "FP8_PERCHANNEL": 44, "NVFP4": 48}.get(method, 96)
    checkpoint(tmp_path, EXPORTED[method], 3, hidden=hidden, width=width)
    for parts, isa in (1, "auto"), (2, "portable"), (3, "auto"):
        layer = loaded(tmp_path, method, hidden, width, parts, mask=PLACES == 0, isa=isa)
        for ranks in 1, 2, 4, 8:
            check(layer, tmp_path, ranks % 3, ranks, margin=64 if parts < 3 else 3)


def test_large_experts_and_weights_from_the_cache(tmp_path):
    checkpoint(tmp_path, "bf16", 3, hidden=2048, width=768)
    for _ in range(2):
        layer = loaded(tmp_path, "BF16", 2048, 768, cache=tmp_path / "cache")
        check(layer, tmp_path, 1, 2)
    assert all("hit" in note for note in layer.cache_notes)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_experts_that_are_stored_in_one_tensor_with_gate_and_up_together(tmp_path, is_transposed):
    ((gate, up, down),) = checkpoint(tmp_path, "bf16", 3, width=96)
    buffers = Buffers(expected(tmp_path, "BF16", 1, 4))
    tensors = {"gate_up_proj": torch.cat([gate, up], 1), "down_proj": down}
    tensors = {name: (it.mT if is_transposed else it).bfloat16().contiguous() for name, it in tensors.items()}
    save_file(
        {f"model.layers.0.mlp.experts.{name}": it for name, it in tensors.items()}, tmp_path / "model.safetensors"
    )
    reconfigure(tmp_path, model_type="unheard_of", hidden_act="silu")
    layer = loaded(tmp_path, "BF16", width=96)
    layer.submit_write_weight_scale_to_buffer(4, 1, *buffers.addresses)
    layer.sync_write_weight_scale_to_buffer()
    assert buffers.are_right()


def change_scales(folder, change):
    tensors = load_file(folder / "model.safetensors").items()
    save_file({name: change(it) if "_scale" in name else it for name, it in tensors}, folder / "model.safetensors")


@pytest.mark.filterwarnings("ignore:.*fall back")
@pytest.mark.parametrize("method", ["MXFP4", "MXFP8"])
def test_the_least_power_of_two_survives(tmp_path, method):
    checkpoint(tmp_path, EXPORTED[method], 3)
    change_scales(tmp_path, lambda scales: scales * (torch.rand(scales.shape) < 0.5))
    check(loaded(tmp_path, method), tmp_path, 0, 2)


def test_it_runs_in_the_background_and_in_order(tmp_path):
    checkpoint(tmp_path, "int4", 3)
    layer, buffers = loaded(tmp_path, "RAWINT4"), Buffers(expected(tmp_path, "RAWINT4", 2, 2))
    for expert in 0, 1, 2:
        layer.submit_write_weight_scale_to_buffer(2, expert, *buffers.addresses)
    eventually(buffers.are_right)
    layer.sync_write_weight_scale_to_buffer()
    assert buffers.are_right()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_exports_without_its_parents_thread(tmp_path):
    checkpoint(tmp_path, "int4", 3)
    layer, buffers = loaded(tmp_path, "RAWINT4"), Buffers(expected(tmp_path, "RAWINT4", 2, 1))
    check(layer, tmp_path, 0, 1)
    if not (child := os.fork()):
        try:
            layer.submit_write_weight_scale_to_buffer(1, 2, *buffers.addresses)
            layer.sync_write_weight_scale_to_buffer()
            os._exit(0 if buffers.are_right() else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    ("method", "width", "ranks", "message"),
    [
        ("FP8", 384, 2, "2 GPU ranks would each get 192 .* splits the blocks of 128"),
        ("FP8", 128, 2, "splits the blocks of 128"),
        ("RAWINT4", 64, 4, "splits the blocks of 32"),
        ("MXFP8", 96, 2, "splits the blocks of 32"),
        ("NVFP4", 48, 2, "splits the blocks of 16"),
        ("BF16", 64, 3, "GPU ranks: expected a count that divides the experts' width, 64, found 3"),
        ("BF16", 64, 0, "GPU ranks"),
        ("BF16", 66, 2, "each get 33 .* rows of 33 codes are not whole words"),
    ],
)
def test_a_cut_that_cannot_be_made_is_refused(tmp_path, method, width, ranks, message):
    checkpoint(tmp_path, EXPORTED[method], 3, width=width)
    with pytest.raises(ValueError, match=message):
        loaded(tmp_path, method, width=width).submit_write_weight_scale_to_buffer(ranks, 0, [], [], [], [])


def test_weights_that_the_hosts_buffers_cannot_hold_are_refused(tmp_path):
    def export(layer, expert=0):
        layer.submit_write_weight_scale_to_buffer(1, expert, [], [], [], [])

    for method, kind in ("GPTQ_INT4", "gptq"), ("AMXINT4", "bf16"), ("AMXINT8", "bf16"):
        (values,) = checkpoint(tmp_path, kind, 3)
        with pytest.raises(NotImplementedError, match=f"{method}; set --kt-gpu-prefill-token-threshold to 0"):
            export(loaded(tmp_path, method))
    layer = loaded(tmp_path, "BF16", mask=PLACES == 0, load_masked_experts=False)
    with pytest.raises(ValueError, match="expert 1 is not loaded"):
        export(layer, 1)
    with pytest.raises(ValueError, match="expert: expected 0 to 2, found 3"):
        export(layer, 3)
    layer.load_weights_from_tensors(*values)
    with pytest.raises(NotImplementedError, match="weight export of f32 under BF16"):
        export(layer)
    layer.method = "RAWINT4"
    with pytest.raises(RuntimeError, match="load_weights first"):
        export(layer)
    checkpoint(tmp_path, "int4", 3)
    change_scales(tmp_path, torch.Tensor.half)
    with pytest.raises(ValueError, match="their scales are F16, and the host's are BF16"):
        export(loaded(tmp_path, "RAWINT4"))


def test_addresses_are_checked_before_anything_is_written(tmp_path):
    checkpoint(tmp_path, "int4", 3)
    layer, buffers = loaded(tmp_path, "RAWINT4"), Buffers(expected(tmp_path, "RAWINT4", 0, 2))
    w13, scales, w2, last = buffers.addresses

    def export(*addresses):
        layer.submit_write_weight_scale_to_buffer(2, 0, w13, scales, list(addresses), last)
        layer.sync_write_weight_scale_to_buffer()

    for addresses, message in [
        (w2[:1], "w2_weight_ptrs: expected an address for each of 2 ranks, found 1"),
        ([w2[0], 0], r"w2_weight_ptrs\[1\]: expected an address, found 0x0"),
        ([w2[0], 2**64 - 1], "expected an address"),
        ([w2[0], w2[0] + 8], r"w2_weight_ptrs\[0\] overlap those of w2_weight_ptrs\[1\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            export(*addresses)
    assert all((it == MARGIN).all() for rank in buffers.own for it in rank)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_neither_waits_for_its_parents_exports_nor_repeats_them(tmp_path):
    checkpoint(tmp_path, "bf16", 3, hidden=2048, width=768)
    layer = loaded(tmp_path, "BF16", 2048, 768)
    busy, last = (Buffers(expected(tmp_path, "BF16", 1, 1)) for _ in range(2))
    for buffers in [busy] * 200 + [last]:
        layer.submit_write_weight_scale_to_buffer(1, 1, *buffers.addresses)
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        start = last.own[0][0].numpy()[:4096]
        before = start.tobytes()
        layer.sync_write_weight_scale_to_buffer()
        os._exit(start.tobytes() != before)
    layer.sync_write_weight_scale_to_buffer()
    assert os.waitpid(child, 0)[1] == 0 and last.are_right()
