"""Packs experts from NumPy arrays, routes some tokens, and checks the result."""

import moe_cpu
import numpy as np

E, K, H, WIDTH, TOKENS = 16, 2, 256, 128, 5
rng = np.random.default_rng(0)
gate_up = rng.standard_normal((E, 2 * WIDTH, H), "float32") / 16
down = rng.standard_normal((E, H, WIDTH), "float32") / 16
hidden, logits = rng.standard_normal((TOKENS, H), "float32"), rng.standard_normal((TOKENS, E), "float32")

experts = moe_cpu.Experts(gate_up=gate_up, down=down, layout="ENK", hidden_size=H, intermediate_size=WIDTH, top_k=K)
ids, weights = moe_cpu.grouped_topk(hidden, logits, K, renormalize=True, num_expert_group=4, topk_group=2)
output = experts(hidden, ids, weights)

gate, up = np.split(np.einsum("tknh,th->tkn", gate_up[ids], hidden), 2, axis=-1)
expected = np.einsum("tk,tkhn,tkn->th", weights, down[ids], gate / (1 + np.exp(-gate)) * up)
error = np.linalg.norm(output - expected) / np.linalg.norm(expected)
print(f"{experts.isa}: relative error {error:.1e}")
if not error < 5e-3:
    raise SystemExit("over the error budget")
