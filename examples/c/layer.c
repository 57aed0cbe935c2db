// Runs one MoE block of a checkpoint on the F32 rows of stdin, and writes its F32 rows to stdout.
//
//     cargo build --release
//     cc examples/c/layer.c -Imoe-c/include -Ltarget/release -lmoe_c -o layer
//     LD_LIBRARY_PATH=target/release ./layer MODEL LAYER <input >output
#include <moe.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST_TOKENS = 512 };

static void check(MoeStatus status) {
    if (status != MOE_STATUS_OK) {
        fprintf(stderr, "error: %s\n", moe_last_error());
        exit(1);
    }
}

static void warn(void *stream, const char *line) {
    fprintf(stream, "warning: %s\n", line);
}

int main(int count, char **arguments) {
    if (count != 3) {
        fprintf(stderr, "usage: layer MODEL LAYER <input >output\n");
        return 2;
    }
    moe_set_warning_handler(warn, stderr);
    MoeModel *model;
    check(moe_model_open(arguments[1], &model));
    MoeModelShape shape;
    check(moe_model_shape(model, &shape));
    MoeLayer *layer;
    check(moe_layer_load(model, strtoul(arguments[2], NULL, 10), NULL, &layer));
    moe_model_free(model);

    MoeWorkspace *workspace;
    check(moe_workspace_new(&workspace));
    size_t row_bytes = shape.hidden_size * sizeof(float);
    float *hidden = calloc(MOST_TOKENS, row_bytes);
    float *output = calloc(MOST_TOKENS, row_bytes);
    size_t tokens;
    while ((tokens = fread(hidden, row_bytes, MOST_TOKENS, stdin)) > 0) {
        check(moe_layer_forward(layer, workspace, tokens, "F32", hidden, NULL, output));
        fwrite(output, row_bytes, tokens, stdout);
    }

    free(output);
    free(hidden);
    moe_workspace_free(workspace);
    moe_layer_free(layer);
    return 0;
}
