// Moves a rollout on by a frame: each of the input's frames takes the next one's values, and the last the prediction's.
//
// The input is [sample, frame, value] in f32, perhaps with static channels after the frames. A thread takes one value
// of one sample through all the frames, so the move needs no second buffer. It is bound by memory.

#include "args.cuh"
#include "device.cuh"

ATCA_KERNEL(feed_back, FeedbackArgs, kBlockThreads) {
  const uint32_t count = args.samples * args.frame_values;
  for (uint32_t at = blockIdx.x * kBlockThreads + threadIdx.x; at < count; at += gridDim.x * kBlockThreads) {
    float* value = args.input + at / args.frame_values * args.input_values + at % args.frame_values;
    for (uint32_t frame = 1; frame < args.history; ++frame, value += args.frame_values) {
      *value = value[args.frame_values];
    }
    *value = args.prediction[at];
  }
}
