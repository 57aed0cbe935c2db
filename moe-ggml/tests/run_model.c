// Runs a prompt through libllama and then some tokens one by one, and writes every token's F32 logits to stdout.
//
// usage: run_model MODEL PROMPT_TOKENS LATER_TOKENS THREADS
// At the end it copies /proc/self/status to stderr.
#include "programs.h"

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
    require(count == 5, "run without four arguments");
    int prompt = atoi(arguments[2]), later = atoi(arguments[3]);
    struct llama_model *model = load(arguments[1]);
    struct llama_context *context = llama_init_from_model(model, settings_for(atoi(arguments[4])));
    require(context, "make a context");
    int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    decode(context, 0, prompt, vocabulary);
    for (int place = prompt; place < prompt + later; place++) {
        decode(context, place, 1, vocabulary);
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
