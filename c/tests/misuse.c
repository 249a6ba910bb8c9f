// Calls the library wrongly, and from two threads. It prints each status and message.

#include <atca.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

enum { CELLS = 256 };

static atca_engine* engine;
static float wave[CELLS];

static void report(const char* call, int status) { printf("%s|%d|%s\n", call, status, atca_last_error()); }

static atca_field field_of(float* data) { return (atca_field){.data = data, .channels = 1, .sides = {CELLS}}; }

// Each thread fails in its own way between predictions, and must find its own message.
static void* predict_often(void* name) {
  float first[CELLS], next[CELLS];
  const atca_field input = field_of(wave), outputs[2] = {field_of(first), field_of(next)};
  const atca_parameter unknown = {.name = name, .values = wave, .count = 1};
  const atca_request wrong = {.parameters = &unknown, .parameter_count = 1};
  for (int round = 0; round < 50; ++round) {
    if (atca_predict(engine, &input, &outputs[round > 0], NULL) != ATCA_OK || *atca_last_error()) return NULL;
    if (round > 0 && memcmp(first, next, sizeof first) != 0) return NULL;
    if (atca_predict(engine, &input, &outputs[1], &wrong) == ATCA_OK || !strstr(atca_last_error(), name)) return NULL;
  }
  return name;
}

int main(void) {
  float next[CELLS];
  for (int cell = 0; cell < CELLS; ++cell) wave[cell] = sinf(6.2831853f * cell / CELLS);
  report("no model", atca_open(NULL, NULL, &engine));
  report("unknown model", atca_open("nothing", NULL, &engine));
  report("no handle", atca_open("burgers", NULL, NULL));
  report("unknown device", atca_open("burgers", &(atca_options){.device = "abacus"}, &engine));
  const atca_field input = field_of(wave), output = field_of(next);
  report("no engine", atca_predict(engine, &input, &output, NULL));
  report("open", atca_open("burgers", &(atca_options){.device = "cpu"}, &engine));
  report("no input", atca_predict(engine, NULL, &output, NULL));
  report("no data", atca_predict(engine, &input, &(atca_field){.channels = 1, .sides = {CELLS}}, NULL));
  report("short output", atca_predict(engine, &input, &(atca_field){next, 1, 1, {CELLS - 1}}, NULL));
  report("two channels", atca_predict(engine, &(atca_field){wave, 1, 2, {CELLS / 2}}, &output, NULL));
  report("huge", atca_predict(engine, &(atca_field){wave, SIZE_MAX, 1, {CELLS}}, &output, NULL));
  report("unknown order", atca_predict(engine, &(atca_field){wave, 1, 1, {CELLS}, 9}, &output, NULL));
  report("unknown effort", atca_predict(engine, &input, &output, &(atca_request){.effort = -1}));
  report("no parameters", atca_predict(engine, &input, &output, &(atca_request){.parameter_count = 1}));

  pthread_t threads[2];
  void* results[2];
  for (int i = 0; i < 2; ++i) pthread_create(&threads[i], NULL, predict_often, i ? "second" : "first");
  for (int i = 0; i < 2; ++i) pthread_join(threads[i], &results[i]);
  printf("two threads|%d|\n", !results[0] || !results[1]);

  wave[7] = NAN;
  report("not finite", atca_predict(engine, &input, &input, NULL));
  atca_close(engine);
  atca_close(NULL);
  return 0;
}
