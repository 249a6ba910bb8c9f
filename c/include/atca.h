// The atca engine, for C. `cargo run --example header > c/include/atca.h` writes this file from c/src.
//
// A struct of zeros has every default. A function that can fail returns ATCA_OK or a kind of error, and
// atca_last_error then gives the message.

#ifndef ATCA_H
#define ATCA_H

#include <stddef.h>
#include <stdint.h>

// The model's own threshold or budget.
#define ATCA_EFFORT_DEFAULT 0

// Every step whose priority is at least the amount.
#define ATCA_EFFORT_THRESHOLD 1

// So many steps a patch on average.
#define ATCA_EFFORT_BUDGET 2

// Steps until the forecast relative L2 error is at most the amount.
#define ATCA_EFFORT_TOLERANCE 3

// So many steps on the whole field.
#define ATCA_EFFORT_UNIFORM 4

// `u[sample][channel][x][y]`, which is the engine's own order and needs no copy.
#define ATCA_ORDER_C 0

// `u[sample][x][y][channel]`.
#define ATCA_ORDER_C_CHANNELS_LAST 1

// Fortran's `u(x, y, channel, sample)`.
#define ATCA_ORDER_FORTRAN 2

// Fortran's `u(channel, x, y, sample)`.
#define ATCA_ORDER_FORTRAN_CHANNELS_FIRST 3

// The host's memory.
#define ATCA_MEMORY_HOST 0

// The memory of the engine's GPU, in its primary context.
#define ATCA_MEMORY_DEVICE 1

// The call has succeeded.
#define ATCA_OK 0

// An argument, the input or a setting does not suit the model.
#define ATCA_ERROR_INPUT 1

// The model is missing or damaged.
#define ATCA_ERROR_MODEL 2

// The device is missing, or has reported a fault.
#define ATCA_ERROR_DEVICE 3

// The work does not fit in the device's memory.
#define ATCA_ERROR_MEMORY 4

// A prediction is not finite.
#define ATCA_ERROR_NUMERICAL 5

// The library has a fault of its own. Close the engine.
#define ATCA_ERROR_INTERNAL 6

// A model on a device. Threads that share one take turns.
typedef struct atca_engine atca_engine;

// Where and how an engine runs.
typedef struct atca_options {
  // "auto", "cpu", "cuda" or "cuda:N". Null is "auto".
  const char *device;
  // "f16", "bf16" or "f32". Null is the device's own.
  const char *precision;
  // A local model's boundary rules, such as "wall,periodic". Null keeps the model's own.
  const char *boundaries;
  // The CPU's threads. Zero is one for each core.
  size_t threads;
  // The most bytes that a prediction takes on its device. Zero is what is free.
  size_t memory;
  // Unless it is zero, an input that is far from the training data is a warning and no error.
  int32_t regardless;
} atca_options;

// What a caller needs to know of a model.
typedef struct atca_facts {
  // The axes of its grid.
  size_t axes;
  // The grid that it was trained on.
  size_t sides[3];
  // The channels of an input.
  size_t channels;
  // The channels of a prediction.
  size_t outputs;
  // The time that a prediction advances, or zero for a steady model.
  double dt;
} atca_facts;

// A batch of fields of floats, with no gaps between them.
typedef struct atca_field {
  // The first value.
  float *data;
  // The fields in the batch. Zero stands for one.
  size_t samples;
  // The values in each cell.
  size_t channels;
  // The cells along x, y and z, and zero for an axis that the model lacks.
  size_t sides[3];
  // One of `ATCA_ORDER_*`.
  int32_t order;
  // One of `ATCA_MEMORY_*`.
  int32_t memory;
} atca_field;

// One of the equation's parameters.
typedef struct atca_parameter {
  // Its name.
  const char *name;
  // One value, or one for each sample, in the host's memory.
  const float *values;
  // How many values there are.
  size_t count;
} atca_parameter;

// The settings of one prediction.
typedef struct atca_request {
  // One of `ATCA_EFFORT_*`.
  int32_t effort;
  // The number of the frame in a rollout, which keys a model's noise.
  uint32_t frame;
  // The threshold, the budget, the tolerance or the depth.
  double amount;
  // The seed of a model's noise.
  uint64_t seed;
  // Any parameters that differ from the model's defaults.
  const struct atca_parameter *parameters;
  // How many of those there are.
  size_t parameter_count;
  // The `CUstream` or `cudaStream_t` that fields in device memory are ordered on. Null is the default stream.
  void *stream;
} atca_request;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Opens a shipped model by its name, or a model file. `options` may be null. On failure, `*engine` is null.
//
// # Safety
// Each pointer is null, or points to what its type says.
int32_t atca_open(const char *model, const struct atca_options *options, struct atca_engine **engine);

// Fills in what a caller needs to know of an engine's model.
//
// # Safety
// Each pointer is null, or points to what its type says.
int32_t atca_describe(const struct atca_engine *engine, struct atca_facts *facts);

// Predicts one frame from `input` into `output`, which may be the same memory. `request` may be null.
//
// In the host's memory the prediction is complete on return, and a failure leaves the input as it was. In device
// memory it is only queued on the request's stream. One that is not finite is then the error of a later call, or of
// `atca_synchronize`.
//
// # Safety
// Each pointer is null, or points to what its type says. A field's data is as large as its shape.
int32_t atca_predict(const struct atca_engine *engine,
                     const struct atca_field *input,
                     const struct atca_field *output,
                     const struct atca_request *request);

// Waits for the predictions in device memory, and reports one that was not finite.
//
// # Safety
// The pointer is null, or points to an open engine.
int32_t atca_synchronize(const struct atca_engine *engine);

// Frees an engine. Null is ignored.
//
// # Safety
// The pointer is null, or points to an open engine that no other thread is using.
void atca_close(struct atca_engine *engine);

// The message of this thread's last call, which is empty after a success. It lasts until the thread's next call.
const char *atca_last_error(void);

// The warnings of that call, one on each line, such as a parameter outside the range of training.
const char *atca_last_warnings(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* ATCA_H */
