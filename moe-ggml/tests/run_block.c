// Runs one layer's MoE block through libllama, on the F32 rows of stdin, and writes its F32 rows to stdout.
//
// usage: run_block MODEL INPUT OUTPUT TOKENS THREADS [every-node]
// INPUT and OUTPUT name nodes of the graph. With `every-node` it looks at them all, as llama-imatrix does.
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    const char *input;
    const char *output;
    bool looks_at_every_node;
} Watch;

static void require(bool holds, const char *what) {
    if (!holds) {
        fprintf(stderr, "run_block: cannot %s\n", what);
        exit(1);
    }
}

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

static void say_errors(enum ggml_log_level level, const char *text, void *user) {
    (void)user;
    if (level == GGML_LOG_LEVEL_ERROR) {
        fputs(text, stderr);
    }
}

static void say_thread_count(void) {
    FILE *status = fopen("/proc/self/status", "r");
    char line[256];
    while (fgets(line, sizeof line, status)) {
        if (strncmp(line, "Threads:", strlen("Threads:")) == 0) {
            fputs(line, stderr);
        }
    }
    fclose(status);
}

int main(int count, char **arguments) {
    require(count >= 6, "run without five arguments");
    Watch watch = {arguments[2], arguments[3], count > 6};
    int tokens = atoi(arguments[4]);

    llama_log_set(say_errors, NULL);
    llama_backend_init();
    struct llama_model *model = llama_model_load_from_file(arguments[1], llama_model_default_params());
    require(model, "load the model");
    struct llama_context_params settings = llama_context_default_params();
    settings.n_ctx = 256;
    settings.n_threads = settings.n_threads_batch = atoi(arguments[5]);
    settings.cb_eval = on_node;
    settings.cb_eval_user_data = &watch;
    struct llama_context *context = llama_init_from_model(model, settings);
    require(context, "make a context");

    struct llama_batch batch = llama_batch_init(tokens, 0, 1);
    batch.n_tokens = tokens;
    for (int place = 0; place < tokens; place++) {
        batch.token[place] = 0;
        batch.pos[place] = place;
        batch.n_seq_id[place] = 1;
        batch.seq_id[place][0] = 0;
        // The last layer drops the tokens that need no logits.
        batch.logits[place] = true;
    }
    require(llama_decode(context, batch) == 0, "decode");
    say_thread_count();

    llama_batch_free(batch);
    llama_free(context);
    llama_model_free(model);
    return 0;
}
