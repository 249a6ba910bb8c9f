// Predicts a field of Fortran's order in a GPU's memory, on a stream, and compares it with the host's path.

#include <assert.h>
#include <atca.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

// These come from the driver, whose header needs a toolkit.
int cuDevicePrimaryCtxRetain(void** context, int device);
int cuCtxSetCurrent(void* context);
int cuStreamCreate(void** stream, unsigned flags);
int cuStreamSynchronize(void* stream);
int cuMemAllocAsync(float** address, size_t bytes, void* stream);
int cuMemcpyHtoDAsync_v2(float* target, const void* source, size_t bytes, void* stream);
int cuMemcpyDtoHAsync_v2(void* target, const float* source, size_t bytes, void* stream);

enum { NX = 24, NY = 16, CHANNELS = 4, NON_BLOCKING = 1 };

static float u[CHANNELS][NY][NX], expected[CHANNELS][NY][NX], found[CHANNELS][NY][NX];

static atca_field field_of(float* data, int memory) {
  return (atca_field){data, 1, CHANNELS, {NX, NY}, ATCA_ORDER_FORTRAN, memory};
}

int main(void) {
  for (int cell = 0; cell < NX * NY; ++cell) {
    u[0][cell / NX][cell % NX] = 1;
    u[3][cell / NX][cell % NX] = cell % NX < 7 && cell / NX > 9 ? 4 : 2.5f;
  }
  atca_engine* engine;
  assert(atca_open("euler", &(atca_options){.device = "cuda"}, &engine) == ATCA_OK);
  const atca_field input = field_of(**u, ATCA_MEMORY_HOST), output = field_of(**expected, ATCA_MEMORY_HOST);
  assert(atca_predict(engine, &input, &output, NULL) == ATCA_OK);

  void *context, *stream;
  float* resident;
  assert(!cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxSetCurrent(context));
  assert(!cuStreamCreate(&stream, NON_BLOCKING) && !cuMemAllocAsync(&resident, sizeof u, stream));
  const atca_field field = field_of(resident, ATCA_MEMORY_DEVICE);
  const atca_request request = {.stream = stream};
  assert(!cuMemcpyHtoDAsync_v2(resident, u, sizeof u, stream));
  assert(atca_predict(engine, &field, &field, &request) == ATCA_OK);
  assert(!cuMemcpyDtoHAsync_v2(found, resident, sizeof u, stream) && !cuStreamSynchronize(stream));
  assert(memcmp(found, expected, sizeof u) == 0);

  // A fault comes with a later call, and only once.
  u[0][3][3] = NAN;
  assert(!cuMemcpyHtoDAsync_v2(resident, u, sizeof u, stream));
  assert(atca_predict(engine, &field, &field, &request) == ATCA_OK);
  assert(atca_synchronize(engine) == ATCA_ERROR_NUMERICAL && strstr(atca_last_error(), "in an earlier call"));
  assert(atca_synchronize(engine) == ATCA_OK);
  atca_close(engine);
  return 0;
}
