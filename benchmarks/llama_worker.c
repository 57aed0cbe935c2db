// Keeps a model open in libllama 1.0, and times what each line of stdin asks for. llama_gpu.py builds and drives it.
//
// usage: llama_worker MODEL LOAD_MODE EXPERTS_ON_CPU
//
//   context THREADS BATCH CACHE_MIB CPU_SHARE UPLOADS    makes a new context
//   run TOKENS STEP SEED                                 feeds so many tokens to an empty context, STEP at a time
//   logits TOKENS STEP SEED FILE                         does the same, and saves the logits of the last tokens
//
// It answers each line with the seconds that it took.
#include "../moe-ggml/tests/programs.h"
#include <time.h>

enum { SAVED_TOKENS = 32 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

// With a file, it writes the logits of the last SAVED_TOKENS there.
static void feed(struct llama_context *context, int tokens, int step, int seed, FILE *file) {
    int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
    struct llama_batch batch = batch_of(0, step);
    llama_memory_clear(llama_get_memory(context), false);
    srand48(seed);
    for (int first = 0; first < tokens; first += step) {
        int outputs = 0;
        for (int place = 0; place < step; place++) {
            batch.token[place] = lrand48() % vocabulary;
            batch.pos[place] = first + place;
            outputs += batch.logits[place] = file ? first + place >= tokens - SAVED_TOKENS : place == step - 1;
        }
        require(llama_decode(context, batch) == 0, "decode");
        llama_synchronize(context);
        if (file && outputs) {
            fwrite(llama_get_logits(context), sizeof(float), (size_t)outputs * vocabulary, file);
        }
    }
    llama_batch_free(batch);
}

int main(int count, char **arguments) {
    require(count == 4, "run without three arguments");
    llama_log_set(say_errors, NULL);
    ggml_backend_load_all();
    struct llama_model_tensor_buft_override on_cpu[2] = {{"ffn_.*_exps", ggml_backend_cpu_buffer_type()}};
    struct llama_model_params loading = llama_model_default_params();
    loading.load_mode = llama_load_mode_from_str(arguments[2]);
    loading.tensor_buft_overrides = atoi(arguments[3]) ? on_cpu : NULL;
    struct llama_model *model = load(arguments[1], loading);

    struct llama_context *context = NULL;
    for (char line[4096], path[4096]; fgets(line, sizeof line, stdin);) {
        double start = now();
        int threads, batch, mebibytes, uploads, tokens, step, seed;
        float share;
        if (sscanf(line, "context %d %d %d %f %d", &threads, &batch, &mebibytes, &share, &uploads) == 5) {
            struct llama_context_params settings = settings_for(threads);
            settings.n_ctx = settings.n_batch = settings.n_ubatch = batch;
            settings.moe_cache_size = (size_t)mebibytes << 20;
            settings.moe_cache_cpu_share = share;
            settings.op_offload = uploads;
            llama_free(context);
            require(context = llama_init_from_model(model, settings), "make a context");
        } else if (sscanf(line, "run %d %d %d", &tokens, &step, &seed) == 3) {
            feed(context, tokens, step, seed, NULL);
        } else {
            require(sscanf(line, "logits %d %d %d %4095[^\n]", &tokens, &step, &seed, path) == 4, "understand a line");
            FILE *file = fopen(path, "wb");
            require(file, "write the logits");
            feed(context, tokens, step, seed, file);
            fclose(file);
        }
        printf("%f\n", now() - start);
        fflush(stdout);
    }
    llama_free(context);
    llama_model_free(model);
    return 0;
}
