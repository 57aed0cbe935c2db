"""Local ranks on Gloo. Run as a script, this file is one rank."""

import datetime
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from moe_cpu import Layer
from moe_cpu.distributed import DistributedLayer
from reference import checkpoint, error

ENVIRONMENT = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}


@pytest.mark.parametrize(("ranks", "experts"), [(2, 7), (3, 7), (3, 2)])
def test_ranks_match_one_process(tmp_path, ranks, experts):
    checkpoint(tmp_path, "int4", experts)
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]
    subprocess.run([*torchrun, __file__, tmp_path], check=True, timeout=1200, env=ENVIRONMENT)


def test_a_dead_rank_is_an_error_for_the_others(tmp_path):
    checkpoint(tmp_path)
    ranks = [subprocess.Popen([sys.executable, __file__, tmp_path, str(rank)], env=ENVIRONMENT) for rank in range(3)]
    assert [rank.wait(1200) for rank in ranks] == [0, 9, 0]


def agree(folder):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    layer, whole, x = (
        DistributedLayer.from_pretrained(folder, 0),
        Layer.from_pretrained(folder, 0),
        torch.randn(2, 9, 128),
    )
    assert error(layer(x), whole(x).double()) < 1e-5
    _, ids, weights = whole(x, return_routing=True)
    torch.testing.assert_close(layer(x, return_routing=True)[1:], (ids, weights))
    given, counts = {"topk_ids": ids - 1, "topk_weights": weights}, torch.zeros(layer.num_experts, dtype=torch.int64)
    assert error(layer(x, **given, expert_counts=counts), whole(x, **given).double()) < 1e-5
    assert counts.sum() == (ids > 0).sum()
    held = torch.tensor(layer.nbytes)
    dist.all_reduce(held)
    assert held == whole.nbytes
    with pytest.raises(ValueError, match="one size on all ranks"):
        layer(x[0, : 1 + dist.get_rank()])
    with pytest.raises(TypeError if dist.get_rank() else RuntimeError):
        layer(x.double() if dist.get_rank() else x)
    dist.destroy_process_group()


def survive(folder, rank):
    hour = datetime.timedelta(hours=1)
    dist.init_process_group("gloo", f"file://{folder}/store", hour, 3, rank)
    layer = DistributedLayer.from_pretrained(folder, 0)
    layer(torch.ones(1, 128))
    dist.barrier()
    if rank == 1:
        os._exit(9)
    with pytest.raises(RuntimeError):
        layer(torch.ones(1, 128))
    os._exit(0)


if __name__ == "__main__":
    survive(sys.argv[1], int(sys.argv[2])) if sys.argv[2:] else agree(sys.argv[1])
