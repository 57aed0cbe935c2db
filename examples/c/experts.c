// Routes a few tokens, and runs experts from this program's own tensors on its own OpenMP threads.
//
//     cargo build --release
//     cc -fopenmp examples/c/experts.c -Imoe-c/include -Ltarget/release -lmoe_c -lm -o experts
//     LD_LIBRARY_PATH=target/release ./experts
#include <math.h>
#include <moe.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>

enum { EXPERTS = 8, TOP_K = 2, HIDDEN = 128, WIDTH = 64, TOKENS = 5 };

static float gate[EXPERTS][WIDTH][HIDDEN], up[EXPERTS][WIDTH][HIDDEN], down[EXPERTS][HIDDEN][WIDTH];
static float hidden[TOKENS][HIDDEN], logits[TOKENS][EXPERTS], output[TOKENS][HIDDEN];
static int32_t ids[TOKENS][TOP_K];
static float weights[TOKENS][TOP_K];

static void check(MoeStatus status) {
    if (status != MOE_STATUS_OK) {
        fprintf(stderr, "error: %s\n", moe_last_error());
        exit(1);
    }
}

static void randomize(void *array, size_t bytes) {
    float *values = array;
    for (size_t place = 0; place < bytes / sizeof(float); place++) {
        values[place] = (float)rand() / (float)RAND_MAX - 0.5f;
    }
}

// Lends our threads for one phase of a call.
static void broadcast(void *user, size_t workers, MoeWork work, void *phase) {
    (void)user;
#pragma omp parallel for schedule(static, 1)
    for (size_t worker = 0; worker < workers; worker++) {
        work(phase, worker);
    }
}

static MoeProjection stack_of(const void *matrices, size_t outputs, size_t inputs) {
    MoeTensor weight = {
        .data = matrices,
        .bytes = EXPERTS * outputs * inputs * sizeof(float),
        .dtype = "F32",
        .rank = 3,
        .shape = {EXPERTS, outputs, inputs},
    };
    return (MoeProjection){.weight = weight};
}

static double dot(const float *row, const float *x) {
    double sum = 0;
    for (int column = 0; column < HIDDEN; column++) {
        sum += (double)row[column] * x[column];
    }
    return sum;
}

// The relative error of `output`, against plain loops.
static double error_of_output(void) {
    double gaps = 0, sizes = 0;
    for (int token = 0; token < TOKENS; token++) {
        double expected[HIDDEN] = {0};
        for (int choice = 0; choice < TOP_K; choice++) {
            int expert = ids[token][choice];
            for (int inner = 0; inner < WIDTH; inner++) {
                double gated = dot(gate[expert][inner], hidden[token]);
                double activated = gated / (1 + exp(-gated)) * dot(up[expert][inner], hidden[token]);
                for (int row = 0; row < HIDDEN; row++) {
                    expected[row] += weights[token][choice] * down[expert][row][inner] * activated;
                }
            }
        }
        for (int row = 0; row < HIDDEN; row++) {
            gaps += pow(output[token][row] - expected[row], 2);
            sizes += pow(expected[row], 2);
        }
    }
    return sqrt(gaps / sizes);
}

int main(void) {
    randomize(gate, sizeof gate);
    randomize(up, sizeof up);
    randomize(down, sizeof down);
    randomize(hidden, sizeof hidden);
    randomize(logits, sizeof logits);

    MoeThreads *threads;
    check(moe_threads_of_host((size_t)omp_get_max_threads(), broadcast, NULL, &threads));
    MoeOptions options = {.threads = threads};
    MoeExpertsConfig config = {.experts = EXPERTS, .top_k = TOP_K, .hidden_size = HIDDEN, .expert_width = WIDTH};
    MoeProjection gates = stack_of(gate, WIDTH, HIDDEN);
    MoeProjection ups = stack_of(up, WIDTH, HIDDEN);
    MoeProjection downs = stack_of(down, HIDDEN, WIDTH);
    MoeExpertsWeights tensors = {.gate = &gates, .up = &ups, .down = &downs};
    MoeExperts *experts;
    check(moe_experts_load(&config, &tensors, &options, &experts));

    MoeRule rule = {.experts = EXPERTS, .top_k = TOP_K, .renormalize = true};
    MoeRouter *router;
    check(moe_router_new(&rule, &router));
    MoeWorkspace *workspace;
    check(moe_workspace_new(&workspace));

    check(moe_router_route(router, TOKENS, logits[0], ids[0], weights[0]));
    check(moe_experts_forward(experts, workspace, TOKENS, "F32", hidden, ids[0], weights[0], output));
    double error = error_of_output();
    printf("moe-kernels %s: relative error %.1e\n", moe_version(), error);

    moe_workspace_free(workspace);
    moe_router_free(router);
    moe_experts_free(experts);
    moe_threads_free(threads);
    return error <= 5e-3 ? 0 : 1;
}
