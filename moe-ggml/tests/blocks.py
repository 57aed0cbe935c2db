"""The graphs of llama.cpp's `build_moe_ffn`, with their values from NumPy in float64."""

import math

import ggml
import numpy as np
from ggml import Graph
from gguf import GGMLQuantizationType as Type
from host import BUDGET, counts, error

EXPERTS, HIDDEN, WIDTH = 6, 256, 96
FLOAT = 4


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def silu(x):
    return x * sigmoid(x)


def gelu(x):
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def soft_cap_node(graph, x, cap):
    return graph.scale(graph.tanh(graph.scale(x, 1 / cap)), cap)


def situ_gate_node(graph, gate):
    return graph.mul(soft_cap_node(graph, gate, 0.5), graph.sigmoid(gate))


def situ_gate(gate):
    return 0.5 * np.tanh(gate / 0.5) * sigmoid(gate)


# Each has its nodes, then its values. Limits are low, so that they bite.
GATED = {
    "swiglu": (lambda graph, gate, up: graph.swiglu_split(gate, up), lambda gate, up: silu(gate) * up),
    "oai": (
        lambda graph, gate, up: graph.swiglu_oai(gate, up, 1.5, 0.7),
        lambda gate, up: np.minimum(gate, 0.7) * sigmoid(1.5 * np.minimum(gate, 0.7)) * (up.clip(-0.7, 0.7) + 1),
    ),
    "clamp": (
        lambda graph, gate, up: graph.swiglu_clamp(gate, up, 0.7),
        lambda gate, up: silu(np.minimum(gate, 0.7)) * up.clip(-0.7, 0.7),
    ),
    "geglu": (lambda graph, gate, up: graph.geglu_split(gate, up), lambda gate, up: gelu(gate) * up),
    "reglu": (lambda graph, gate, up: graph.reglu_split(gate, up), lambda gate, up: np.maximum(gate, 0) * up),
    "geglu_erf": (
        lambda graph, gate, up: graph.geglu_erf_split(gate, up),
        lambda gate, up: gate / 2 * (1 + np.vectorize(math.erf)(gate / math.sqrt(2))) * up,
    ),
    "step": (
        lambda graph, gate, up: graph.mul(graph.clamp(graph.silu(gate), -math.inf, 0.7), graph.clamp(up, -0.7, 0.7)),
        lambda gate, up: np.minimum(silu(gate), 0.7) * up.clip(-0.7, 0.7),
    ),
    "situ": (
        lambda graph, gate, up: graph.mul(situ_gate_node(graph, gate), soft_cap_node(graph, up, 2.0)),
        lambda gate, up: situ_gate(gate) * 2 * np.tanh(up / 2),
    ),
    "situ_uncapped": (
        lambda graph, gate, up: graph.mul(situ_gate_node(graph, gate), up),
        lambda gate, up: situ_gate(gate) * up,
    ),
}
UNGATED = {
    "silu": (lambda graph, _, up: graph.silu(up), lambda _, up: silu(up)),
    "gelu": (lambda graph, _, up: graph.gelu(up), lambda _, up: gelu(up)),
    "relu": (lambda graph, _, up: graph.relu(up), lambda _, up: np.maximum(up, 0)),
    "relu2": (lambda graph, _, up: graph.sqr(graph.relu(up)), lambda _, up: np.maximum(up, 0) ** 2),
}
# These are close to a known one, and must not be taken for it.
UNKNOWN = {
    "geglu_quick": (
        lambda graph, gate, up: graph.geglu_quick_split(gate, up),
        lambda gate, up: gate * sigmoid(1.702 * gate) * up,
    ),
    "step_with_two_limits": (
        lambda graph, gate, up: graph.mul(graph.clamp(graph.silu(gate), -math.inf, 0.3), graph.clamp(up, -0.7, 0.7)),
        lambda gate, up: np.minimum(silu(gate), 0.3) * up.clip(-0.7, 0.7),
    ),
    "situ_with_sigmoid_of_up": (
        lambda graph, gate, up: graph.mul(graph.mul(soft_cap_node(graph, gate, 0.5), graph.sigmoid(up)), up),
        lambda gate, up: 0.5 * np.tanh(gate / 0.5) * sigmoid(up) * up,
    ),
}


class Block:
    """Each step gives a node and its float64 values. `has` names what differs from the plainest block."""

    def __init__(self, activation="swiglu", has="", tokens=5, top_k=3, experts=EXPERTS):
        self.graph = graph = Graph()
        self.has, self.tokens, self.top_k, self.experts = has.split(), tokens, top_k, experts
        if "embedding" in self.has:
            # As in a model, the CPU has a split before any GPU does.
            graph.expand(graph.get_rows(graph.table(graph.normals(2, 8)), graph.input(np.int32([1]))))
        ranks = graph.normals(tokens, experts).argsort().astype(np.int32)
        if "absent_experts" in self.has:
            ranks[1, 0] = ranks[3] = -1
        # As in llama.cpp, the ids are the first columns of a wider tensor.
        self.ids = graph.view_2d(graph.input(ranks), top_k, tokens, experts * FLOAT, 0), ranks[:, :top_k]
        self.product_ids = self.ids
        if "cache" in self.has:
            # Beside llama.cpp's expert cache, the products skip the experts that the GPU has.
            graph.expand(self.ids[0])
            misses = np.where(self.ids[1] % 2, self.ids[1], np.int32(-1))
            self.product_ids = graph.input(misses), misses
        self.hidden = graph.normals(tokens, 1, HIDDEN)
        self.weights = graph.normals(tokens, top_k, 1)
        x, weights = self.computed(self.hidden), self.computed(self.weights)
        self.input, self.stacks = x, {}
        if "weight_on_input" in self.has:
            x = graph.mul(graph.repeat_4d(x[0], HIDDEN, top_k, tokens, 1), weights[0]), x[1] * weights[1]

        gate, self.up = self.gate_and_up(x, is_gated=activation not in UNGATED)
        nodes, values = (GATED | UNGATED | UNKNOWN)[activation]
        self.activated = nodes(graph, gate[0], self.up[0]), values(gate[1], self.up[1])
        self.down = down = self.project_down(self.activated)
        if "norm" in self.has:
            gains = graph.normals(HIDDEN)
            scaled = down[1] * gains
            root = np.sqrt((scaled**2).mean(axis=-1, keepdims=True) + 0.01)
            down = graph.rms_norm(graph.mul(down[0], graph.table(gains)), 0.01), scaled / root
        if "weight_on_input" not in self.has:
            down = graph.mul(down[0], weights[0]), down[1] * weights[1]
        self.output = self.add_choices(down)

    def computed(self, array):
        """A node of the host's, whose memory the block's output may take."""
        return self.graph.expand(self.graph.scale(self.graph.input(array), 1.0)), array.astype(np.float64)

    def gate_and_up(self, x, is_gated):
        if "fused" not in self.has:
            up = self.project("up", x, Type.Q4_K, WIDTH, HIDDEN)
            return self.project("gate", x, Type.Q8_0, WIDTH, HIDDEN) if is_gated else (None, None), up
        node, values = self.project("gate_up", x, Type.Q4_K, 2 * WIDTH, HIDDEN)
        row = 2 * WIDTH * FLOAT
        halves = [
            (
                self.graph.view_3d(node, WIDTH, self.top_k, self.tokens, row, row * self.top_k, first * FLOAT),
                values[..., first : first + WIDTH],
            )
            for first in (0, WIDTH)
        ]
        return halves[::-1] if "up_first" in self.has else halves

    def project_down(self, activated):
        graph, (node, values) = self.graph, activated
        if "rescaling" in self.has:
            # The peak is over 2^-3, where llama.cpp has 2^10, so that the factors are not all 1.
            peak = graph.pool_1d(graph.abs(node), 0, WIDTH, WIDTH, 0)
            exponent = graph.ceil(graph.scale(graph.log(graph.scale(peak, 8.0)), 1 / math.log(2)))
            factor = graph.exp(graph.scale(graph.clamp(exponent, 0.0, 127.0), math.log(2)))
            node = graph.div(node, factor)
        if "rotation" in self.has:
            node, values = self.rotate(node, values)
        node, values = self.project("down", (node, values), Type.Q5_0, HIDDEN, WIDTH)
        return graph.mul(node, factor) if "rescaling" in self.has else node, values

    def rotate(self, node, values):
        graph, size = self.graph, 32
        if "signs" in self.has:
            signs = np.sign(graph.normals(WIDTH))
            node, values = graph.mul(node, graph.table(signs)), values * signs
        matrix = np.float32([[(-1) ** (i & j).bit_count() for i in range(size)] for j in range(size)]) / size**0.5
        product = graph.mul_mat(graph.table(matrix), graph.reshape_2d(node, size, values.size // size))
        ggml.call("mul_mat_set_hint", product, 1)
        rotated = (values.reshape(-1, size) @ matrix).reshape(values.shape)
        return graph.reshape_4d(product, WIDTH, self.top_k, self.tokens, 1), rotated

    def project(self, name, x, kind, outputs, inputs):
        graph, (id_node, ids) = self.graph, self.ids
        experts, (own_id_node, own_ids) = self.experts, self.product_ids
        if "other_experts" in self.has:
            own_ids[0, 0] = (ids[0, 0] + 1) % experts
        tensor, matrices = graph.weight(Type.TQ2_0 if f"{name}_on_host" in self.has else kind, experts, outputs, inputs)
        self.stacks[name] = tensor
        node = graph.mul_mat_id(tensor, x[0], own_id_node)
        values = (matrices[own_ids] @ x[1][..., None])[..., 0] * (own_ids >= 0)[..., None]
        if f"{name}_factors" in self.has:
            factor_node, factors = self.computed(graph.normals(self.tokens, self.top_k, 1))
            node, values = graph.mul(node, factor_node), values * factors
        if "scales" in self.has:
            scales = graph.normals(experts)
            for_each_token = graph.repeat_4d(
                graph.reshape_3d(graph.table(scales), 1, experts, 1), 1, experts, self.tokens, 1
            )
            node, values = graph.mul(node, graph.get_rows(for_each_token, id_node)), values * scales[ids, None]
        if "biases" in self.has or ("inner_biases" in self.has and name != "down"):
            biases = graph.normals(experts, outputs)
            self.last_biases = graph.table(biases), biases
            node, values = graph.add_id(node, self.last_biases[0], id_node), values + biases[ids]
        return node, values

    def add_choices(self, weighted):
        graph, (node, values) = self.graph, weighted
        choices = list(range(self.top_k))
        if "one_choice_twice" in self.has:
            choices[-1] = 0
        row = HIDDEN * FLOAT
        graph.expand(node)
        views = [graph.expand(graph.view_2d(node, HIDDEN, self.tokens, row * self.top_k, it * row)) for it in choices]
        total = views[0]
        for view in views[1:]:
            total = graph.expand(graph.add(total, view))
        return graph.cont(total) if self.top_k == 1 else total, values[:, choices].sum(axis=1)

    def check(self, capfd, *also, budget=BUDGET, **options):
        """Runs it, and says how."""
        nodes, expected = zip(self.output, *also, strict=True)
        for got, values in zip(self.graph.try_run(*nodes, **options), expected, strict=True):
            assert error(got, values) <= budget
        return counts(capfd.readouterr().err)
