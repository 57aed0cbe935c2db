// Runs one layer's MoE block through libllama, on the F32 rows of stdin, and writes its F32 rows to stdout.
//
// usage: run_block MODEL INPUT OUTPUT TOKENS THREADS [every-node]
// INPUT and OUTPUT name nodes of the graph. With `every-node` it looks at them all, as llama-imatrix does.
#include "programs.h"
#include <string.h>

typedef struct {
    const char *input;
    const char *output;
    bool looks_at_every_node;
} Watch;

// llama.cpp first asks whether we want to see a node, and if so calls again once it is computed.
static bool on_node(struct ggml_tensor *node, bool is_asking, void *user) {
    const Watch *watch = user;
    bool is_input = strcmp(node->name, watch->input) == 0;
    bool is_output = strcmp(node->name, watch->output) == 0;
    if (is_asking) {
        return is_input || is_output || watch->looks_at_every_node;
    }
    size_t bytes = ggml_nbytes(node);
    void *values = malloc(bytes);
    if (is_input) {
        require(fread(values, 1, bytes, stdin) == bytes, "read the input");
        ggml_backend_tensor_set(node, values, 0, bytes);
    }
    if (is_output) {
        ggml_backend_tensor_get(node, values, 0, bytes);
        fwrite(values, 1, bytes, stdout);
    }
    free(values);
    return true;
}

int main(int count, char **arguments) {
    require(count >= 6, "run without five arguments");
    Watch watch = {arguments[2], arguments[3], count > 6};
    int tokens = atoi(arguments[4]);

    struct llama_model *model = load(arguments[1], llama_model_default_params());
    struct llama_context_params settings = settings_for(atoi(arguments[5]));
    settings.cb_eval = on_node;
    settings.cb_eval_user_data = &watch;
    struct llama_context *context = llama_init_from_model(model, settings);
    require(context, "make a context");

    struct llama_batch batch = batch_of(0, tokens);
    require(llama_decode(context, batch) == 0, "decode");

    llama_batch_free(batch);
    llama_free(context);
    llama_model_free(model);
    return 0;
}
