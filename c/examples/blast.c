// Steps a blast wave with `euler`, and heats its centre between the frames.
//
//   cc blast.c $(pkg-config --cflags --libs atca) -o blast

#include <atca.h>
#include <stdio.h>

enum { NX = 96, NY = 64, CHANNELS = 4, DENSITY = 0, ENERGY = 3, FRAMES = 8 };

static float u[CHANNELS][NX][NY];

static void heat(float energy) {
  for (int x = 0; x < NX; ++x) {
    for (int y = 0; y < NY; ++y) {
      if ((x - 40) * (x - 40) + (y - 30) * (y - 30) < 100) u[ENERGY][x][y] += energy;
    }
  }
}

int main(void) {
  for (int cell = 0; cell < NX * NY; ++cell) {
    u[DENSITY][cell / NY][cell % NY] = 1;
    u[ENERGY][cell / NY][cell % NY] = 2.5f;
  }
  atca_engine* engine;
  const atca_field field = {.data = &u[0][0][0], .channels = CHANNELS, .sides = {NX, NY}};
  const atca_request request = {.effort = ATCA_EFFORT_BUDGET, .amount = 0.25};
  int status = atca_open("euler", NULL, &engine);
  for (int frame = 0; frame < FRAMES && status == ATCA_OK; ++frame) {
    heat(0.5f);
    status = atca_predict(engine, &field, &field, &request);
  }
  if (status == ATCA_OK) {
    printf("%.6f\n", u[DENSITY][52][30]);
  } else {
    fprintf(stderr, "error: %s\n", atca_last_error());
  }
  atca_close(engine);
  return status;
}
