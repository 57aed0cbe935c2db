// What the examples do not reach: quantized tensors, parameters, and each kind of error. Values are worked out by hand.
#include <math.h>
#include <moe.h>
#include <stdio.h>
#include <string.h>

enum { EXPERTS = 2, SIZE = 32 };

static int failures;

#define EXPECT(holds) expect(holds, __LINE__)
// The call must give this status, and a message that has `cause`.
#define REFUSED(call, status, cause) EXPECT((call) == MOE_STATUS_##status && strstr(moe_last_error(), cause))
#define DONE(call) EXPECT((call) == MOE_STATUS_OK)

static void expect(bool holds, int line) {
    if (!holds) {
        fprintf(stderr, "line %d failed; the last error was: %s\n", line, moe_last_error());
        failures++;
    }
}

static bool is_near(double got, double expected) {
    return fabs(got - expected) <= 5e-3 * fabs(expected);
}

// Each of these holds the identity matrix for expert 0, and twice that for expert 1.
static struct {
    uint16_t scale;
    int8_t codes[SIZE];
} q8_0[EXPERTS][SIZE];
static int8_t int8[EXPERTS][SIZE][SIZE];
static float int8_scales[EXPERTS][SIZE];

static void fill_weights(void) {
    const uint16_t half_in_f16 = 0x3800;
    for (int expert = 0; expert < EXPERTS; expert++) {
        for (int row = 0; row < SIZE; row++) {
            q8_0[expert][row].scale = half_in_f16;
            int8_scales[expert][row] = 0.5f;
            q8_0[expert][row].codes[row] = int8[expert][row][row] = (int8_t)(2 + 2 * expert);
        }
    }
}

static const MoeProjection BLOCKS = {.weight = {q8_0, sizeof q8_0, "q8_0", 3, {EXPERTS, SIZE, SIZE}}};
static const MoeProjection SCALED = {
    .weight = {int8, sizeof int8, "I8", 3, {EXPERTS, SIZE, SIZE}},
    .scales = {int8_scales, sizeof int8_scales, "F32", 3, {EXPERTS, SIZE, 1}},
};
static const MoeExpertsConfig CONFIG = {.experts = EXPERTS, .top_k = 2, .hidden_size = SIZE, .expert_width = SIZE};

// Every value of the output is the same, for an input of ones through expert 1 with a weight of 3.
static float output_of(MoeExpertsConfig config, MoeExpertsWeights tensors, const MoeOptions *options) {
    float hidden[SIZE], output[SIZE] = {0};
    for (int column = 0; column < SIZE; column++) {
        hidden[column] = 1;
    }
    MoeExperts *experts;
    MoeWorkspace *workspace;
    DONE(moe_experts_load(&config, &tensors, options, &experts));
    DONE(moe_workspace_new(&workspace));
    DONE(moe_experts_forward(experts, workspace, 1, "f32", hidden, (int32_t[]){-1, 1}, (float[]){9, 3}, output));
    moe_experts_free(experts);
    moe_workspace_free(workspace);
    return output[SIZE - 1];
}

static double silu(double x) {
    return x / (1 + exp(-x));
}

static void formats_and_activations(void) {
    MoeExpertsWeights blocks = {.gate = &BLOCKS, .up = &BLOCKS, .down = &BLOCKS};
    MoeExpertsWeights scaled = {.gate = &SCALED, .up = &SCALED, .down = &SCALED};
    EXPECT(is_near(output_of(CONFIG, blocks, NULL), 3 * 2 * silu(2) * 2));
    EXPECT(is_near(output_of(CONFIG, scaled, &(MoeOptions){.isa = "Portable", .parts = 1}), 3 * 2 * silu(2) * 2));

    MoeExpertsConfig config = CONFIG;
    config.weight_on_input = true;
    EXPECT(is_near(output_of(config, blocks, NULL), 2 * silu(6) * 6));
    config = CONFIG;
    config.activation = "relu2_no_mul";
    EXPECT(is_near(output_of(config, (MoeExpertsWeights){.up = &BLOCKS, .down = &BLOCKS}, NULL), 3 * 2 * 4));
    config.activation = "clamped_swiglu";
    config.activation_parameters[0] = 1.5f;
    EXPECT(is_near(output_of(config, blocks, NULL), 3 * 2 * silu(1.5) * 1.5));
}

static void in_place(void) {
    MoeExperts *experts;
    MoeWorkspace *workspace;
    // The struct is gone before the call, and the weights get their values only after they are borrowed.
    MoeProjection blocks = BLOCKS;
    MoeExpertsWeights tensors = {.gate = &blocks, .up = &blocks, .down = &blocks};
    memset(q8_0, 0, sizeof q8_0);
    DONE(moe_experts_in_place(&CONFIG, &tensors, NULL, &experts));
    fill_weights();
    blocks = SCALED;
    float hidden[SIZE] = {1}, output[SIZE];
    DONE(moe_workspace_new(&workspace));
    DONE(moe_experts_forward(experts, workspace, 1, "F32", hidden, (int32_t[]){-1, 1}, (float[]){9, 3}, output));
    EXPECT(is_near(output[0], 3 * 2 * silu(2) * 2) && output[1] == 0);
    moe_workspace_free(workspace);
    moe_experts_free(experts);
    REFUSED(moe_experts_in_place(&CONFIG, &tensors, NULL, &experts), INVALID, "in place");
}

static void one_after_another(void *calls, size_t workers, MoeWork work, void *phase) {
    ++*(int *)calls;
    for (size_t worker = workers; worker > 0; worker--) {
        work(phase, worker - 1);
    }
}

static void external_threads(void) {
    int calls = 0;
    MoeThreads *threads;
    DONE(moe_threads_of_host(3, one_after_another, &calls, &threads));
    MoeExpertsWeights blocks = {.gate = &BLOCKS, .up = &BLOCKS, .down = &BLOCKS};
    EXPECT(is_near(output_of(CONFIG, blocks, &(MoeOptions){.threads = threads}), 3 * 2 * silu(2) * 2));
    EXPECT(calls > 0);
    moe_threads_free(threads);
    REFUSED(moe_threads_of_host(3, NULL, NULL, &threads), INVALID, "broadcast");
    REFUSED(moe_threads_new(0, &threads), INVALID, "threads");
}

static void grouped_routing(void) {
    // The bias makes the second group the better, though the first has the best expert.
    const float bias[] = {0, -1, 0, 0}, logits[] = {5, 4, 0, 1};
    MoeRule rule = {4, 1, "sigmoid", bias, .groups = 2, .kept_groups = 1, .scale = 2.5f};
    MoeRouter *router;
    int32_t id;
    float weight;
    DONE(moe_router_new(&rule, &router));
    DONE(moe_router_route(router, 1, logits, &id, &weight));
    EXPECT(id == 3 && is_near(weight, 2.5 * silu(1)));
    REFUSED(moe_router_route(router, 1, NULL, &id, &weight), INVALID, "logits");
    moe_router_free(router);
    rule.scoring = "tanh";
    REFUSED(moe_router_new(&rule, &router), INVALID, "tanh");
    EXPECT(router == NULL);
}

static void wrong_loads(void) {
    MoeExperts *experts;
    MoeProjection down = BLOCKS;
    MoeExpertsWeights tensors = {.gate = &BLOCKS, .up = &BLOCKS, .down = &down};
    REFUSED(moe_experts_load(NULL, &tensors, NULL, &experts), INVALID, "config");
    REFUSED(moe_experts_load(&CONFIG, &tensors, NULL, NULL), INVALID, "NULL");
    REFUSED(moe_experts_load(&CONFIG, &tensors, &(MoeOptions){.precision = "exact"}, &experts), INVALID, "exact");
    down.weight.bytes--;
    REFUSED(moe_experts_load(&CONFIG, &tensors, NULL, &experts), INVALID, "down.weight");
    down = BLOCKS;
    down.weight.rank = 5;
    REFUSED(moe_experts_load(&CONFIG, &tensors, NULL, &experts), INVALID, "rank");
    tensors = (MoeExpertsWeights){.gate = &BLOCKS, .gate_up = &BLOCKS, .down = &BLOCKS};
    REFUSED(moe_experts_load(&CONFIG, &tensors, NULL, &experts), INVALID, "gate_up");
    MoeModel *model;
    REFUSED(moe_model_open("no/such.gguf", &model), IO, "no/such.gguf");
    EXPECT(model == NULL && !moe_model_has_experts(model, 0));
    moe_model_free(model);
}

static void wrong_calls(void) {
    MoeExperts *experts;
    MoeWorkspace *workspace;
    MoeExpertsWeights tensors = {.gate = &BLOCKS, .up = &BLOCKS, .down = &BLOCKS};
    DONE(moe_experts_load(&CONFIG, &tensors, NULL, &experts));
    DONE(moe_workspace_new(&workspace));
    float x[2 * SIZE] = {0}, y[SIZE], weights[] = {1, 1};
    int32_t ids[] = {0, 1}, beyond[] = {0, 7};
    DONE(moe_experts_forward(experts, workspace, 0, "F32", NULL, NULL, NULL, NULL));
    REFUSED(moe_experts_forward(experts, NULL, 1, "F32", x, ids, weights, y), INVALID, "workspace");
    REFUSED(moe_experts_forward(experts, workspace, 1, "I32", x, ids, weights, y), INVALID, "dtype");
    REFUSED(moe_experts_forward(experts, workspace, 1, "F32", x, beyond, weights, y), INVALID, "7");
    REFUSED(moe_experts_forward(experts, workspace, 1, "F32", x, ids, weights, x + 1), INVALID, "overlaps");
    REFUSED(moe_experts_forward(experts, workspace, 1, "F32", (char *)x + 1, ids, weights, y), INVALID, "aligned");
    REFUSED(moe_experts_forward(experts, workspace, SIZE_MAX, "F32", x, ids, weights, y), INVALID, "size");
    moe_workspace_free(workspace);
    moe_experts_free(experts);
}

// Floats of 1 on the diagonal. In int4 they stay 1, and the small weight beside each becomes 0.
static void settings(void) {
    static float floats[EXPERTS][SIZE][SIZE];
    for (int row = 0; row < SIZE; row++) {
        floats[1][row][row] = 1;
        floats[1][row][row ^ 1] = 0.03f;
    }
    MoeProjection matrix = {.weight = {floats, sizeof floats, "F32", 3, {EXPERTS, SIZE, SIZE}}};
    MoeExpertsWeights tensors = {.gate = &matrix, .up = &matrix, .down = &matrix};
    MoeSettings *settings;
    MoeExperts *experts;
    MoeWorkspace *workspace;
    DONE(moe_workspace_new(&workspace));
    DONE(moe_settings_new(&(MoeOptions){.parts = 1}, &settings));
    REFUSED(moe_settings_set(settings, "paging", "true"), INVALID, "widen_codebooks");
    REFUSED(moe_settings_set(settings, "quantize", "int2"), INVALID, "int4");
    REFUSED(moe_experts_load_with(&CONFIG, &tensors, NULL, &experts), INVALID, "settings");
    for (int is_quantized = 0; is_quantized < 2; is_quantized++) {
        float hidden[SIZE] = {1}, output[SIZE];
        DONE(moe_settings_set(settings, "quantize", is_quantized ? "int4" : "none"));
        DONE((is_quantized ? moe_experts_load_with : moe_experts_in_place_with)(&CONFIG, &tensors, settings, &experts));
        DONE(moe_experts_forward(experts, workspace, 1, "F32", hidden, (int32_t[]){-1, 1}, (float[]){9, 1}, output));
        EXPECT(fabs(output[0] - silu(1)) < 0.02 && (output[1] == 0) == is_quantized);
        moe_experts_free(experts);
    }
    moe_settings_free(settings);
    moe_workspace_free(workspace);
}

int main(void) {
    fill_weights();
    formats_and_activations();
    in_place();
    settings();
    external_threads();
    grouped_routing();
    wrong_loads();
    wrong_calls();
    return failures > 0;
}
