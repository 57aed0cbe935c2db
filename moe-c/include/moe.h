// The C interface of moe-kernels. Link to libmoe_c. This file is generated: do not edit it.
//
// - A function that can fail returns a MoeStatus, and moe_last_error() then names the cause. One that
//   makes an object writes it to its last argument, or NULL if it fails.
// - A pointer may be NULL only where its comment says so; any other NULL is an error. An array must
//   have the length that its comment gives, and may be NULL if that is 0. No output may overlap an input.
// - Nothing keeps a pointer that it was given, except a callback, its user data, and weights in place.
// - Each object has a function that frees it, which takes NULL too. Objects may be freed in any order.
// - Any number of threads may share an object through a const pointer.
// - Zero a struct before you fill it in: zero is each field's default. Names may be in any letter case.

#ifndef MOE_H
#define MOE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The outcome of a call.
typedef enum MoeStatus {
  MOE_STATUS_OK = 0,
  // An argument, tensor or file holds something that it must not.
  MOE_STATUS_INVALID = 1,
  // The input is well formed, but this build or this CPU cannot run it.
  MOE_STATUS_UNSUPPORTED = 2,
  // A file could not be read or written.
  MOE_STATUS_IO = 3,
  MOE_STATUS_OUT_OF_MEMORY = 4,
  // A fault in this library. Its objects remain usable.
  MOE_STATUS_INTERNAL = 5,
} MoeStatus;

// The routed experts of one layer, packed or in place.
typedef struct MoeExperts MoeExperts;

// A model's whole MoE module: its router, its experts and any shared expert.
typedef struct MoeLayer MoeLayer;

// A checkpoint of a known family, before any weight is read.
typedef struct MoeModel MoeModel;

// Turns each token's logits into its experts and their weights.
typedef struct MoeRouter MoeRouter;

// All options of a layer: those of `MoeOptions`, and those that are set by name.
typedef struct MoeSettings MoeSettings;

// A set of threads. Layers keep their own reference to it.
typedef struct MoeThreads MoeThreads;

// Scratch memory for any number of layers, one call at a time. It grows to fit the largest call.
typedef struct MoeWorkspace MoeWorkspace;

// The shape and function of a layer's experts.
typedef struct MoeExpertsConfig {
  size_t experts;
  size_t top_k;
  size_t hidden_size;
  size_t expert_width;
  // "silu", which is the default, "gelu", "gelu_tanh", "relu", "clamped_swiglu", "swiglustep",
  // "swigluoai" or "situ"; or, without a gate, "relu_no_mul", "relu2_no_mul", "silu_no_mul" or
  // "gelu_tanh_no_mul".
  const char *activation;
  // The limit of "clamped_swiglu" (10) or "swiglustep" (7); alpha (1.702) and the limit (7) of
  // "swigluoai"; or beta (4) and linear_beta (25) of "situ".
  float activation_parameters[2];
  // Whether a routing weight multiplies an expert's input, as in Llama-4, rather than its output.
  bool weight_on_input;
  // The layer's index, which names it in warnings and in the cache.
  size_t layer;
} MoeExpertsConfig;

// A row-major tensor in the caller's memory, of any alignment. One that is all zeros is absent.
typedef struct MoeTensor {
  const void *data;
  // The size of the data, which is checked against the type and shape.
  size_t bytes;
  // A type of safetensors, such as "BF16", "F8_E4M3" or "U8", or of ggml, such as "Q4_K".
  const char *dtype;
  size_t rank;
  // The outermost dimension comes first. A type of ggml counts weights, not blocks.
  size_t shape[4];
} MoeTensor;

// One matrix for each expert. Every tensor has the experts along its first dimension, and all but
// the weight may be absent. The format follows from the tensors; docs/formats.md has their shapes.
typedef struct MoeProjection {
  struct MoeTensor weight;
  struct MoeTensor scales;
  struct MoeTensor zeros;
  // GPTQ's g_idx.
  struct MoeTensor group_index;
  struct MoeTensor bias;
  // What an expert's weights are multiplied by: ModelOpt's weight_scale_2, or GGUF's scale.
  struct MoeTensor global_scale;
  // What they are divided by: compressed-tensors' weight_global_scale.
  struct MoeTensor global_divisor;
  // How integer codes are packed: "plain", which is the default, "compressed-tensors", "awq-gemm", "awq-gemv",
  // "gptq-v1", "gptq-v2" or "signed".
  const char *packing;
  // Inputs that share a scale. By default, the scales divide each row evenly.
  size_t group_size;
  // Outputs and inputs of FP8 weights that share a scale.
  size_t block[2];
  // Whether a matrix is [inputs, outputs] rather than [outputs, inputs].
  bool inputs_first;
} MoeProjection;

// The projections of the experts. Give `down`, with `gate` and `up`, or `gate_up`, or `up` alone
// for an activation that has no gate. The others are NULL.
typedef struct MoeExpertsWeights {
  const struct MoeProjection *gate;
  const struct MoeProjection *up;
  // All of gate's outputs, then all of up's.
  const struct MoeProjection *gate_up;
  const struct MoeProjection *down;
  // Whether `gate_up` has an output of gate and one of up in turn instead.
  bool interleaved;
} MoeExpertsWeights;

// How a layer is loaded and run. Each pointer may be NULL. This struct never changes, so all further options
// are set on a `MoeSettings`.
typedef struct MoeOptions {
  // "accurate", which is the default, or "fast".
  const char *precision;
  // "amx", "avx512", "avx-vnni", "avx2" or "portable". The default is the best that the CPU has.
  const char *isa;
  // The default is one pool for the process, with a thread for each core.
  const struct MoeThreads *threads;
  // Parts that each expert is cut into. The default is one for each NUMA node.
  size_t parts;
  // A folder that keeps packed weights from one run to the next.
  const char *cache;
  // Bytes that a call's buffers may take. The default is 240 MiB.
  size_t scratch_budget;
} MoeOptions;

// The sizes of a model's first layer with experts.
typedef struct MoeModelShape {
  // Dense ones included.
  size_t layers;
  size_t experts;
  size_t top_k;
  size_t hidden_size;
  size_t expert_width;
} MoeModelShape;

// How experts are chosen and weighted.
typedef struct MoeRule {
  size_t experts;
  size_t top_k;
  // "softmax", which is the default, "sigmoid", "sqrtsoftplus" or "sparsemixer".
  const char *scoring;
  // NULL, or [experts]. It is added to the scores when choosing, but not when weighting.
  const float *bias;
  // Cuts the experts into this many runs, and chooses only from the best `kept_groups`. With a
  // bias a group scores the sum of its best two experts, and without one its best.
  size_t groups;
  size_t kept_groups;
  // Whether a token's weights are divided by their sum.
  bool renormalize;
  // What the weights are then multiplied by. The default is 1.
  float scale;
} MoeRule;

// One worker's share of a phase.
typedef void (*MoeWork)(void *phase, size_t worker);

// Runs one phase on the host's threads.
//
// It calls `work(phase, worker)` for some or all numbers below `workers`, at least one, and never
// for one number twice at once. It returns only when every call has. The workers take their tasks
// from one queue and never wait for each other, so they may run one after another.
typedef void (*MoeBroadcast)(void *user, size_t workers, MoeWork work, void *phase);

// Takes one line, which lasts until it returns. It may be called on any thread, and must not call
// this library.
typedef void (*MoeWarningHandler)(void *user, const char *line);

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Packs the weights into memory of its own. They are only read, and may be freed afterwards.
// `options` may be NULL.
enum MoeStatus moe_experts_load(const struct MoeExpertsConfig *config,
                                const struct MoeExpertsWeights *weights,
                                const struct MoeOptions *options,
                                struct MoeExperts **experts);

// As `moe_experts_load`, with settings in place of options.
enum MoeStatus moe_experts_load_with(const struct MoeExpertsConfig *config,
                                     const struct MoeExpertsWeights *weights,
                                     const struct MoeSettings *settings,
                                     struct MoeExperts **experts);

// As `moe_experts_load`, but the experts run on the weights' own bytes, with no copy. Those must stay as
// they are until `moe_experts_free`; the structs that describe them need not. No weight is read before a
// token needs it.
//
// The weights must be floats or ggml's blocks, with the inputs of each output side by side. The options
// for parts and for the cache do not apply.
enum MoeStatus moe_experts_in_place(const struct MoeExpertsConfig *config,
                                    const struct MoeExpertsWeights *weights,
                                    const struct MoeOptions *options,
                                    struct MoeExperts **experts);

// As `moe_experts_in_place`, with settings in place of options.
enum MoeStatus moe_experts_in_place_with(const struct MoeExpertsConfig *config,
                                         const struct MoeExpertsWeights *weights,
                                         const struct MoeSettings *settings,
                                         struct MoeExperts **experts);

// Overwrites `output` with each token's weighted sum of its experts.
//
// `hidden` and `output` are [tokens, hidden_size], and `dtype` is "F32", "BF16" or "F16". `ids` and
// `weights` are [tokens, top_k]. An id of -1 adds nothing.
enum MoeStatus moe_experts_forward(const struct MoeExperts *experts,
                                   struct MoeWorkspace *workspace,
                                   size_t tokens,
                                   const char *dtype,
                                   const void *hidden,
                                   const int32_t *ids,
                                   const float *weights,
                                   void *output);

void moe_experts_free(struct MoeExperts *experts);

// Opens a model's folder, a GGUF file, or any file of a split set.
enum MoeStatus moe_model_open(const char *path, struct MoeModel **model);

enum MoeStatus moe_model_shape(const struct MoeModel *model, struct MoeModelShape *shape);

// Whether a layer, counted from 0, has experts. It is false for NULL.
bool moe_model_has_experts(const struct MoeModel *model, size_t index);

void moe_model_free(struct MoeModel *model);

// Reads and packs a layer, counted from 0. `options` may be NULL.
enum MoeStatus moe_layer_load(const struct MoeModel *model,
                              size_t index,
                              const struct MoeOptions *options,
                              struct MoeLayer **layer);

// As `moe_layer_load`, with settings in place of options.
enum MoeStatus moe_layer_load_with(const struct MoeModel *model,
                                   size_t index,
                                   const struct MoeSettings *settings,
                                   struct MoeLayer **layer);

// Overwrites `output` with the layer's result for `hidden`.
//
// Both are [tokens, hidden_size], and `dtype` is "F32", "BF16" or "F16". `input_ids` is [tokens]
// with each token's id in the vocabulary. It may be NULL unless the layer routes by it.
enum MoeStatus moe_layer_forward(const struct MoeLayer *layer,
                                 struct MoeWorkspace *workspace,
                                 size_t tokens,
                                 const char *dtype,
                                 const void *hidden,
                                 const int64_t *input_ids,
                                 void *output);

void moe_layer_free(struct MoeLayer *layer);

// Makes settings that start as `options`, which may be NULL.
enum MoeStatus moe_settings_new(const struct MoeOptions *options, struct MoeSettings **settings);

// Sets an option by name. Later releases may add names, and a name that this one lacks is an error.
//
// - "quantize": "int8" or "int4", to shrink float, FP8 or FP4 experts as they load; or "none".
// - "widen_codebooks": "true" or "false". It holds GGUF's IQ1, IQ2 and IQ3 types in 4.3 or 4.6 bits, which is
//   faster.
enum MoeStatus moe_settings_set(struct MoeSettings *settings, const char *name, const char *value);

void moe_settings_free(struct MoeSettings *settings);

enum MoeStatus moe_router_new(const struct MoeRule *rule, struct MoeRouter **router);

// Reads `logits`, [tokens, experts], and writes `ids` and `weights`, both [tokens, top_k]. It runs
// on the calling thread.
enum MoeStatus moe_router_route(const struct MoeRouter *router,
                                size_t tokens,
                                const float *logits,
                                int32_t *ids,
                                float *weights);

void moe_router_free(struct MoeRouter *router);

// The cause of this thread's last failure, in one line. It lasts until the thread's next failure.
const char *moe_last_error(void);

// The version of this library, such as "0.1.0".
const char *moe_version(void);

// Starts a pool of `count` threads, the caller included. They sleep when idle.
enum MoeStatus moe_threads_new(size_t count, struct MoeThreads **threads);

// Runs on up to `count` of the host's own threads, and starts none.
//
// `broadcast` is called on whichever thread loads or runs a layer. `user` may be NULL, and must
// outlast all layers on these threads.
enum MoeStatus moe_threads_of_host(size_t count, MoeBroadcast broadcast, void *user, struct MoeThreads **threads);

void moe_threads_free(struct MoeThreads *threads);

// Sends `handler` the warnings about whatever costs speed. With NULL, as at first, they are dropped.
void moe_set_warning_handler(MoeWarningHandler handler, void *user);

enum MoeStatus moe_workspace_new(struct MoeWorkspace **workspace);

void moe_workspace_free(struct MoeWorkspace *workspace);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* MOE_H */
