// Runs a prompt through libllama and then some tokens one by one, and writes every token's F32 logits to stdout.
//
// usage: run_model MODEL PROMPT_TOKENS LATER_TOKENS THREADS [OPTION]...
// At the end it copies /proc/self/status to stderr.
//
//   cpu=PATTERN   keeps the tensors of these names on the CPU       pinned     reads the file, and does not map it
//   rpc=ADDRESS   adds that server's devices as GPUs                uploads    has those ask for long batches
//   cache=MIB     turns the expert cache on, with a CPU share       prompts=N  ends with N more prompts
#include "programs.h"
#include <string.h>

// As in CUDA and Vulkan.
static bool wants_uploads(ggml_backend_dev_t device, const struct ggml_tensor *node) {
    (void)device;
    return node->op != GGML_OP_GET_ROWS && node->ne[2] >= 32;
}

static void add_rpc(const char *address, bool uploads) {
    // The place of `offload_op` in a device, in words.
    enum { OFFLOAD_OP = 11 };
    ggml_backend_reg_t (*add_server)(const char *) =
        ggml_backend_reg_get_proc_address(ggml_backend_reg_by_name("RPC"), "ggml_backend_rpc_add_server");
    ggml_backend_reg_t server = add_server(address);
    ggml_backend_register(server);
    for (size_t index = 0; uploads && index < ggml_backend_reg_dev_count(server); index++) {
        ((void **)ggml_backend_reg_dev_get(server, index))[OFFLOAD_OP] = wants_uploads;
    }
}

// What follows the option's name, or null if it is not given.
static const char *option(char **arguments, const char *name) {
    for (char **word = arguments + 5; *word; word++) {
        if (strncmp(*word, name, strlen(name)) == 0) {
            return *word + strlen(name);
        }
    }
    return NULL;
}

static void decode(struct llama_context *context, int first, int count, int vocabulary) {
    struct llama_batch batch = batch_of(first, count);
    for (int place = 0; place < count; place++) {
        batch.token[place] = (first + place) * 37 % vocabulary;
    }
    require(llama_decode(context, batch) == 0, "decode");
    fwrite(llama_get_logits(context), sizeof(float), (size_t)count * vocabulary, stdout);
    llama_batch_free(batch);
}

int main(int count, char **arguments) {
    require(count >= 5, "run without four arguments");
    int prompt = atoi(arguments[2]), later = atoi(arguments[3]);
    if (option(arguments, "rpc=")) {
        add_rpc(option(arguments, "rpc="), option(arguments, "uploads"));
    }
    struct llama_model_tensor_buft_override on_cpu[2] = {{option(arguments, "cpu="), ggml_backend_cpu_buffer_type()}};
    struct llama_model_params loading = llama_model_default_params();
    struct llama_context_params settings = settings_for(atoi(arguments[4]));
    loading.tensor_buft_overrides = on_cpu[0].pattern ? on_cpu : NULL;
#ifdef IS_LLAMA_1
    loading.load_mode = option(arguments, "pinned") ? LLAMA_LOAD_MODE_NONE : loading.load_mode;
    if (option(arguments, "cache=")) {
        settings.moe_cache_size = (size_t)atoi(option(arguments, "cache=")) << 20;
        settings.moe_cache_cpu_share = 0.5;
    }
#else
    loading.use_mmap = !option(arguments, "pinned");
#endif
    struct llama_model *model = load(arguments[1], loading);
    struct llama_context *context = llama_init_from_model(model, settings);
    require(context, "make a context");
    int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    decode(context, 0, prompt, vocabulary);
    for (int place = prompt; place < prompt + later; place++) {
        decode(context, place, 1, vocabulary);
    }
    for (int left = option(arguments, "prompts=") ? atoi(option(arguments, "prompts=")) : 0; left > 0; left--) {
        llama_memory_clear(llama_get_memory(context), true);
        decode(context, 0, prompt, vocabulary);
    }

    FILE *status = fopen("/proc/self/status", "r");
    for (char line[256]; fgets(line, sizeof line, status);) {
        fputs(line, stderr);
    }
    fclose(status);
    llama_free(context);
    llama_model_free(model);
    return 0;
}
