// Every kernel, as the one module that build.rs compiles and the library embeds.

#include "attention.cu"
#include "cellwise.cu"
#include "conv.cu"
#include "norm.cu"
#include "patches.cu"
#include "peak.cu"
#include "poisson.cu"
#include "residual.cu"
#include "schedule.cu"
#include "score.cu"
#include "spectral.cu"
#include "state.cu"
