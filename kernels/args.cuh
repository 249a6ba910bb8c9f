// The kernels' arguments. src/backend/cuda/args.rs mirrors each struct, and a test compares the layouts.
// Triples are (planes, rows, columns), and an axis that a field lacks has length one. Offsets into one buffer fit in
// 31 bits.
#pragma once

#include <cstdint>

constexpr int kBlockThreads = 256;  // of every kernel that makes no product on tensor cores
constexpr int kSectorBytes = 32;    // that the caches move at a time
constexpr int kMaxEpilogueOps = 12;
constexpr int kMaxSources = 8;
constexpr int kNormChunkCells = 256;
constexpr int kMomentRows = 32;  // the cells that a convolution sums for a GroupNorm
constexpr int kStagedRows = 128, kMaxBricks = 32, kBrickBytes = 48;  // of a block of a staged convolution
constexpr int kMaxPlanarInputs = 16, kMaxJoinedInputs = 2;
constexpr int kMaxSingleCellLayers = 24, kMaxSingleCellOps = 64;
constexpr int kMaxFieldOutputs = 2;
constexpr int kChainChannels = 4;
constexpr int kMaxChainLayers = 4;  // between the stem and the head
// The scheduler's one launch: its threads and shared memory, and the most patches and the greatest depth that it takes.
constexpr int kScheduleThreads = 1024, kScheduleBytes = 9216, kMaxPatchesAtOnce = 16384, kMaxDepthAtOnce = 14;
constexpr int kTransformTile = 32;
constexpr int kBoundCells = 8;  // of a thread
constexpr int kMaxTrials = 32;
constexpr int kProductRows = 64, kProductColumns = 32, kProductDepth = 32, kProductStages = 3;
constexpr int kTokenChunkCells = 256, kTokenRows = 4;
constexpr int kAttentionSide = 64;  // the queries of a block, the keys of a stage, and a part of a head

enum Format : uint32_t {
  kPlanar,     // f32, with any strides
  kPackedF16,  // channels last, padded with zeros to a multiple of eight
  kPackedBf16,
  kPackedF32,
};

struct View {
  void* data;
  int sample_stride, cell_stride, channel_stride;  // in elements
  int channels;
  uint32_t format;
  uint32_t unused;
};

struct EpilogueOp {
  View view;
  uint32_t operation;
  uint32_t operand;  // the bits of an activation's factor, or the step of a mask, whose view's data is the depths
};

// Three lengths, each with the constants that divide by it without a division.
struct Extent {
  int sides[3];
  uint32_t multipliers[3];
  int shifts[3];
};

struct Patches {
  Extent extent, patch, counts;
};

// What happens to a kernel's values before they leave its registers.
struct Epilogue {
  EpilogueOp ops[kMaxEpilogueOps];
  int length;
  int channels;
  Patches grid;  // for a mask
  int unused;
};

// The list of tiles that a kernel walks. A tile is a sample, a window, or a slot of block-sparse storage.
struct Tiles {
  const uint32_t* order;    // the patch in each slot, or the sample of each tile; null where tile i is sample i
  const uint32_t* count;    // null where the host knows it
  const uint32_t* skipped;  // the tiles at the head of the list to leave out; null for none
  const uint32_t* slots;    // of each patch; null unless the tiles are slots
  const uint32_t* filled;   // the number of slots whose patch is active; null unless rings are computed
  Extent extent;            // of a tile, as it is stored
  Extent walked;            // the part of it that has rows: a slot's margin has none unless rings are computed
  Patches grid;             // a single patch unless the tiles are slots
  int start[3];             // of the walked part
  int margin[3];
  int fixed_count;
};

struct alignas(16) Moments {
  double sum, square;
};

// The moments of one part of a GroupNorm's source. A unit is a channel or a vector of them.
struct MomentTable {
  Moments* data;  // [tile][chunk][unit]
  int chunks, units;
  int unit_shift;     // 2 to this power is the channels of a unit
  int first_channel;  // of the part
};

struct GroupNorm {
  MomentTable tables[kMaxJoinedInputs];
  const float* weight;
  const float* bias;
  double epsilon;
  double value_share;  // one over the values of a group
  int groups;          // 0 for no norm
  int width;           // of a group
  int team_shift;      // 2 to this power is the threads that sum a group
  int unused;
};

// What lies past the ends of an axis.
enum Edge : uint32_t { kZeros, kCircular, kReflect, kReplicate };

struct ConvSource {
  View view;
  const uint32_t* readable;  // the number of its slots that may be read; null if it is dense
  Patches grid;              // a single patch if it is dense
  int margin[3];
  uint32_t edges[3];
  int has_rings;  // whether any other patch is read from the reader's own ring, rather than as zero
};

struct ConvArgs {
  Tiles tiles;  // of the output; for a transposed convolution, of one phase of it
  Epilogue epilogue;
  ConvSource source;
  const void* weights;    // [phase][k tile][padded output channel][64 bytes]; if depthwise, f32 [tap][padded channel]
  const uint8_t* shapes;  // the block shape for each length of the list; null where it is `shape`
  Moments* moments;       // [chunk of 32 rows][vector of channels] of the epilogue's result; null for none
  int target_sides[3];
  Extent phases;
  int taps[3], stride[3], padding[3], dilation[3];
  int k_tiles;
  int split_tiles;  // of K, in each split
  int shape;
  int band_inputs, band_outputs;  // the first so many outputs read only the first so many inputs, and so on
  int unused;
};

// An input channel is (field - minus + shift) * scale. Both point at the channel in the first sample.
struct PlanarChannel {
  const float* field;
  const float* minus;  // null for none
  int sample_stride, minus_stride;
  float shift, scale;
  int cell_stride;  // 0 where one value stands for all the cells of a sample
  int unused;
};

// Eight columns of a staged convolution.
struct alignas(8) Column {
  int cell;     // of their member, from the bundle's first
  int channel;  // negative for padding
};

struct StagedArgs {
  Tiles tiles;  // with each bundle as one cell, and no margin
  Epilogue epilogue;
  ConvSource source;
  PlanarChannel planar[kMaxPlanarInputs];
  const void* joined;     // the channels that follow those of `source`, if it has not all of them
  GroupNorm norm;         // of the inputs; a block then has one brick
  EpilogueOp activation;  // of the normalised inputs, if `is_activated`
  const void* weights;    // [32 columns][k tile][4][lane][16 bytes]
  const int* distances;   // in bytes from a row's first input to each eight elements of K
  const Column* columns;
  const float* bias;      // of each padded channel; the epilogue does not add it
  Moments* moments;       // [chunk of 32 rows][vector of columns]; null for none
  Extent bundle;          // in cells
  Extent brick;           // in bundles
  Extent bricks;          // of a tile
  Extent reach_of_brick;  // its inputs
  Extent column_blocks;   // only the last side counts
  int step[3], reach[3], before[3];
  int target_sides[3], target_margin[3];
  int planar_inputs;  // 0 unless the source is planar
  int block_bricks;
  int input_cells;  // of a block, in whole warps
  int vectors;      // of an input cell
  int team_shift;   // 2 to this power is at least `vectors`
  int skew_shift;
  int k_tiles;
  int is_activated;
  int source_cells;  // of a sample or a slot
  int unused;
};

// The constants of halves.cuh's activation, each as a pair of halves.
struct Activation {
  uint32_t linear, cubic;
};

// A row of a block, or one of its input cells.
struct alignas(8) TabledCell {
  uint16_t origin;   // the number of its brick, or for an input that of its brick and neighbour
  uint16_t in_ring;  // its cell in the own slot, where the neighbour rests
  int distance;      // from the origin's first cell
};

// A sum with a tensor, a store, or else an activation.
struct HalfOp {
  void* data;
  Activation activation;
  uint32_t operation;
  int unused;
};

struct FieldOutput {
  float* data;            // null for none
  const uint32_t* tiles;  // the head of the kernel's list that it takes; null for all of it
};

// Each channel of a planar output is added + sum * gain + offset.
struct FieldWrite {
  const float* added;                     // null for none
  FieldOutput outputs[kMaxFieldOutputs];  // there are none where the epilogue is in halves
  float gains[8], offsets[8];
  int added_stride, output_stride;  // between samples
  int channels;
  int unused;
};

struct TabledArgs {
  StagedArgs staged;
  HalfOp ops[kMaxEpilogueOps];
  FieldWrite field;
  const TabledCell* cells;  // [part][the rows, and then the inputs]
  Extent counts;            // of a sample's patches
  Extent neighbours;
  Extent parts;  // the blocks of a patch; only the last side counts
  int periodic[3];
  int source_steps[3], target_steps[3];  // the cells from one patch of a dense tensor to the next
  int has_rings;
  int target_has_slots;
  int target_cells;  // of a sample or a slot
  int target_vectors;
  int op_count;
  int origins_at;  // in shared memory
  int row_blocks;  // of the launch
  int unused;
};

// A hidden layer of a chain. Its places are bytes of shared memory, or negative for none.
struct ChainLayer {
  const void* weights;
  Activation activation;
  int shown_at;           // its activations, for the next layer
  int kept_at;            // the residual that it starts
  int added_at;           // the residual that it ends
  uint32_t added_factor;  // a pair of halves
  int keeps_activated;
  int unused;
};

// A channel is read as input * scale + shift, and written as added + sum * gain + offset.
struct ChainArgs {
  ChainLayer layers[1 + kMaxChainLayers];  // the stem first
  const void* head_weights;
  const float* inputs[kChainChannels];
  const float* added;  // null for none
  float* output;
  void* features;  // the last hidden layer, channels last; null for none
  float scales[kChainChannels], shifts[kChainChannels];
  float gains[kChainChannels], offsets[kChainChannels];
  Extent blocks;                                  // of a sample
  int sides[2], periodic[2];                      // of the hidden grid
  int input_stride, added_stride, output_stride;  // between samples
  int outputs;
  int feature_planes;
  int head_rows;  // of squares, in a sample
  int block_rows, block_columns;
  int strips;
  int margin;  // the columns before the first that a block stores
  int hidden_layers;
  int field_lag, head_lag;  // the rows that each takes before it reaches the block's first
};

struct PooledHeadArgs {
  Epilogue epilogue;  // of the means
  const uint16_t* features;
  const void* weights;
  Patches grid;
  Activation activation;
  int patches;  // of the batch
  int pitch;    // of the features
  int hidden;   // channels
  float cell_share;
  int unused;
};

struct AddSplitsArgs {
  Tiles tiles;
  Epilogue epilogue;
  View source;  // [split][sample]
  int splits;
  int unused;
};

// Where the tiles are slots, a source may be dense or have a wider margin than theirs.
struct ConcatSource {
  View view;
  int margin[3];
  int has_slots;
};

struct ConcatArgs {
  Tiles tiles;
  Epilogue epilogue;
  ConcatSource sources[kMaxSources];
  int source_count;
  int unused;
};

struct PoolArgs {
  Tiles tiles;
  Epilogue epilogue;
  View source;
  Extent window;
  int source_sides[3];
  int takes_max;
  int team_shift;  // 2 to this power is the lanes that share a window
};

struct SelectArgs {
  Tiles tiles;
  Epilogue epilogue;
  View source;
  const int* listed;  // the source's channel for each padded one of the result; -1 for zeros
};

struct ReshapeArgs {
  Tiles tiles;
  Epilogue epilogue;
  View source;
  int source_channels;
  int channels;
};

// One axis's part of a source cell's index, and of its weight.
struct alignas(8) Share {
  int cell;
  float weight;
};

struct ResampleArgs {
  Tiles tiles;
  Epilogue epilogue;
  ConvSource source;
  const Share* shares;  // two for each plane, then for each row of a plane, then for each column
};

struct PerDepthDecoderArgs {
  Tiles tiles;
  Epilogue epilogue;
  View source;
  const float* weights;    // [depth][padded input channel + 1][padded output channel]; the last row is the bias
  const uint32_t* depths;  // null where every cell has `uniform_depth`
  const uint32_t* order;   // set where each sample is a window or a slot
  Patches grid;
  int uniform_depth;
  int deepest;
  int unused;
};

struct SingleCellLayer {
  View source;
  const float* weights;  // [padded input channel][padded output channel]; null where the source is only copied
  int channels;
  int first_op, end_op;  // of its epilogue
  int waits;             // whether a barrier comes first
};

struct SingleCellArgs {
  SingleCellLayer layers[kMaxSingleCellLayers];
  EpilogueOp ops[kMaxSingleCellOps];
  int layer_count;
  int unused;
};

struct MomentArgs {
  Tiles tiles;
  View source;
  MomentTable table;
};

struct NormArgs {
  Tiles tiles;
  Epilogue epilogue;
  View source;
  GroupNorm norm;
  int slices;  // blocks for each sample
  int unused;
};

struct CellNormArgs {
  Tiles tiles;
  Epilogue epilogue;
  View source;
  float epsilon, floor;
  int centred;
  int team;  // threads that share a group: a power of two, up to a warp
  int groups, width;
};

struct TokenArgs {
  Tiles tiles;
  Epilogue epilogue;
  View weights, values;
  int tokens, width;  // of a head
  int cells;          // of the weights
  int unused;
};

// A matrix whose rows are contiguous, and padded with zeros to a multiple of eight.
struct Factor {
  const void* data;
  int sample_stride, batch_stride, row_stride;  // in elements
  int unused;
};

struct Term {
  Factor left, right;
  int depth;  // 0 for no term
  int unused;
};

// For each listed sample and each batch, the sum of two products. The columns are `groups` padded cells.
struct ProductArgs {
  Tiles tiles;
  Epilogue epilogue;
  Term terms[2];
  Extent items;  // of a sample: batches, blocks of rows and blocks of columns
  int groups;
  int rows;                                 // 0 where the listed samples are the rows
  int batch_cells, row_cells, group_cells;  // how far each index moves the result's cell
};

struct AttentionArgs {
  Tiles tiles;
  Epilogue epilogue;
  View queries, context;
  Extent items;                    // of a sample: the windows, the parts of all heads, and blocks of queries
  int keys;                        // that each query meets
  int key_channel, value_channel;  // where those of its first head begin
  float scale;                     // from scores to powers of two
  int unused;
};

struct WindowedArgs {
  AttentionArgs attention;
  const int* corners;  // the first cell of each window
  const int* kinds;    // the table of the bias that serves each window
  const int* offsets;  // from a window's corner to each of its cells
  const float* bias;   // [kind][head][key][query], times the root of a head's width; or null
  int heads;
  int queries;  // of a window
};

struct Control {
  uint32_t steps;
  uint32_t seed[2];
  uint32_t time;
  uint32_t first_sample;
  float tolerance;
  float carry;
  uint32_t frames;
  float threshold;
};

struct ScoreArgs {
  const float* field;  // null for random difficulties
  const float* minus;  // null for none
  const Control* control;
  float* target;
  Patches grid;
  int periodic[3];
  int samples, channels;
  int roughness;  // whether differences are summed, rather than values
  int unused;
};

enum Status : uint32_t { kAllocated, kRefused, kOutOfReach };

// `kAllocate` stands for the next three where each group has one slice.
enum SchedulePass : uint32_t { kAllocate, kPrioritise, kNarrow, kAssign, kCount, kPlace };
constexpr int kToleranceRounds = 31;  // one for each bit of a priority

// How far the allocation of one group of samples has come.
struct Search {
  uint64_t threshold;  // the greatest key that wins; until a budget's search is done, only its leading bytes
  double allowed_squares;
  uint32_t rank;            // of that key, among those with the same leading bytes
  uint32_t least_priority;  // that a tolerance pays for, as the bits of a float
  uint32_t is_refused, is_done;
};

// What one block has found in a round.
struct Evidence {
  double squares;
  uint32_t counts[kBlockThreads];
};

struct ScheduleArgs {
  const float* difficulty;  // [sample][level][patch]; null where nothing is to be allocated
  const float* divisors;    // null where priorities are the forecast's gains
  const float* field;       // what a tolerance is relative to; null for a budget
  const Control* control;
  const uint32_t* allowances;  // each sample's steps; null where the control block has them
  float* priorities;           // scratch: [group][step][patch of the group's samples]
  uint32_t* allocated;
  uint32_t* status;
  uint32_t* finished_blocks;  // zero between launches
  const uint32_t* depths;     // to pack: the allocated ones, or given ones
  uint32_t* order;
  uint32_t* rows;
  uint32_t* counts;
  Search* searches;    // two of each group; these three are scratch for `schedule_pass`
  Evidence* evidence;  // two of each block
  uint32_t* sizes;     // [depth][warp]
  int samples;
  int patches;  // in one sample
  int max_depth;
  int levels;
  int pooled_samples;  // that share a budget
  int field_values;    // in one sample
  int slices;          // the blocks of a group
  uint32_t pass;
  int round;
  int candidate_shift;  // moves a candidate's number to the top of its word, so that fewer rounds tell keys apart
  int by_threshold;     // whether the control block's threshold takes the place of a search
  uint32_t slots;       // the most patches that a list may hold
  uint32_t* demand;     // gets the patches that want a slot; null where they cannot be too many
  const float* costs;   // of the steps before each level; set where priorities are the forecast's gains
  uint32_t* refusals;   // scratch for the one launch: whether each block met a difficulty that cannot be used
};

struct CarryArgs {
  const float* fresh;  // [sample][level][patch]
  const Control* control;
  float* difficulty;
  uint32_t* allowances;
  uint32_t* remaining;
  float* totals;
  int patches, levels, max_depth;
  int unused;
};

struct SettleArgs {
  View latent, next;  // without data, every sample starts
  const Control* control;
  uint32_t* running;
  float* change;
  uint32_t* steps;
  uint32_t* status;
  int cells;
  int unused;
};

// The packed windows that are active. Without `order`, window i is patch i.
struct Windows {
  const uint32_t* order;
  const uint32_t* count;
  Patches grid;
  Extent extent;  // of a window
  int halo[3], periodic[3];
  int fixed_count;
  int channels;
};

struct GatherArgs {
  Windows windows;
  const float* source;
  float* target;
  int one_cell;
  int unused;
};

struct NoiseArgs {
  Windows windows;
  const Control* control;
  float* target;
  float sigma;
  uint32_t step;
  uint32_t origin[3], last[3];  // the grid's first cell in the whole field, and that field's last
};

struct Cover {
  uint32_t place, local;
  float weight;
};

struct BlendArgs {
  Windows windows;
  const Cover* covers[3];  // two for each position of each axis
  const uint32_t* rows;
  const float* base;
  const float* refined;
  float* target;
  int samples;
  int holds_fields;
};

struct ScatterArgs {
  Tiles tiles;  // the values' slots
  View values;
  View onto;  // the field that they are added to; without data, they replace the target's
  float* target;
};

// What an instruction of the bounds takes its operand from. With none, it works on the running value alone.
enum OperandKind : uint32_t { kNoOperand, kChannel, kOneValue, kConstant, kRegister };

// The op's view is one channel, and its operand the bits of a constant or the number of a register. With `kStore`, the
// running value is written to that channel or register.
struct alignas(16) Instruction {
  EpilogueOp op;
  uint32_t kind;
  int replaces;  // whether the operand takes the running value's place
};

constexpr int kMaxWarmedChannels = 8;

struct BoundArgs {
  View warmed[kMaxWarmedChannels];  // the channels that a block asks for before its first instruction
  const Instruction* instructions;
  int warmed_count;
  int length;
  int samples, cells;
};

// Where one position of an axis takes its value from.
struct Origin {
  uint32_t cell;
  uint32_t turns;  // 1 where a vector's component along the axis changes its sign
  int side;        // whose values it holds; negative for none
};

struct RemapChannel {
  uint32_t values[6];          // the bits that each side holds
  uint32_t sides_with_values;  // a bit for each side; the others hold the nearest cell
  int axis;                    // that it points along; negative for none
};

struct RemapArgs {
  const uint32_t* source;
  uint32_t* target;
  const Origin* origins;  // of the target's planes, then of its rows, then of its columns
  const RemapChannel* channels;
  Extent extent;  // of the target
  int source_sides[3];
  int planes;  // the samples times the channels
  int channel_count;
};

// One channel of a conserved sum. A missing bound is infinite.
struct SumTerm {
  int channel;
  float weight, least, most;
};

constexpr int kSumTotals = 5;
constexpr int kMaxSumSlices = 256;

struct ConserveArgs {
  View before, field;
  View mask;               // without data, every cell counts
  const uint32_t* depths;  // null where no cell is refined
  const SumTerm* terms;
  const int* starts;  // each sum's first term, and then the end of the last one's
  double* totals;     // scratch: [sum][total][block]
  Patches grid;
  int sums;
  int slices;  // the blocks of a sample
  int run;     // 4 if so many cells in a row always share a patch, and else 1
};

struct EnlistArgs {
  const uint32_t* depths;   // of the prediction
  const uint32_t* readers;  // the depths in the next stage's schedule; null unless that stage reads this one
  uint32_t* own;
  Patches grid;
  int patches;                           // of the batch
  uint32_t least_depth, further_depths;  // of the patches that keep the stage's result
  int steps, outer_lists;
  uint32_t least_reader;
  int read_rings;
};

struct ScheduleAtOnceArgs {
  ScheduleArgs schedule;
  EnlistArgs enlist;  // it has no patches unless the depths are a stage's own
};

enum Equation : uint32_t { kBurgers, kWideBurgers, kDarcy, kNavierStokes, kShallowWater };
enum Pass : uint32_t { kResidual, kGradient, kMidpoint, kSensitivity };

// Fields are [sample][channel][cell]. src/physics/residual.rs describes them; those that a pass does not read are null.
struct StencilArgs {
  const float* before;
  const float* after;
  const float* parameter;
  const float* residual;
  const float* gradient;
  const float* stream;
  const float* potential;
  const uint32_t* depths;  // null where every cell is computed
  float* target;
  Patches grid;
  float density[2];  // cells to a unit of length
  float dt;
  uint32_t equation, pass;
  int periodic, channels, samples;
  uint32_t step;
};

struct TransformArgs {
  const float* source;  // [plane][point][line]
  const float* matrix;  // [point][mode]
  const float* scale;   // [line][mode]; null for none
  float* target;        // [plane][line][mode]
  int points, lines, modes;
  int unused;
};

struct FeedbackArgs {
  float* input;
  const float* prediction;
  uint32_t samples;
  uint32_t history;       // the input's frames
  uint32_t frame_values;  // in one sample of the prediction
  uint32_t input_values;  // in one sample of the input
};

struct FiniteArgs {
  const uint32_t* values;  // the bits of floats
  uint32_t* verdicts;      // for each block, 1 if it met a value that is not finite
  uint32_t count;
  int keeps;  // a verdict that is already 1 stays so
};

constexpr int kMaxRank = 5;

struct RestrideArgs {
  float* packed;  // in row-major order
  float* strided;
  uint64_t strides[kMaxRank];
  int sides[kMaxRank];
  int count;
  int packs;  // from `strided` to `packed`, and otherwise back
  int unused;
};

struct PeakArgs {
  float* sink;  // one value for each thread
  int rounds;
  int unused;
};
