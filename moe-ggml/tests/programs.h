// What the programs on libllama share, in the tests and the benchmarks.
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>

static void require(bool holds, const char *what) {
    if (!holds) {
        fprintf(stderr, "cannot %s\n", what);
        exit(1);
    }
}

static void say_errors(enum ggml_log_level level, const char *text, void *user) {
    (void)user;
    if (level == GGML_LOG_LEVEL_ERROR) {
        fputs(text, stderr);
    }
}

static struct llama_model *load(const char *path, struct llama_model_params loading) {
    llama_log_set(say_errors, NULL);
    llama_backend_init();
    struct llama_model *model = llama_model_load_from_file(path, loading);
    require(model, "load the model");
    return model;
}

static struct llama_context_params settings_for(int threads) {
    struct llama_context_params settings = llama_context_default_params();
    settings.n_ctx = 256;
    settings.n_threads = settings.n_threads_batch = threads;
    return settings;
}

// So many tokens of id 0, from the position `first` on.
static struct llama_batch batch_of(int first, int tokens) {
    struct llama_batch batch = llama_batch_init(tokens, 0, 1);
    batch.n_tokens = tokens;
    for (int place = 0; place < tokens; place++) {
        batch.token[place] = 0;
        batch.pos[place] = first + place;
        batch.n_seq_id[place] = 1;
        batch.seq_id[place][0] = 0;
        // The last layer drops the tokens that need no logits.
        batch.logits[place] = true;
    }
    return batch;
}
