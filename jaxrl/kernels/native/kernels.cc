#include "kernels.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <string_view>

#include "threads.h"

namespace jaxrl {
namespace {

constexpr long kMaxParts = 16;
constexpr long kLeastProducts = 100'000;  // In a part, which then takes a few microseconds.
constexpr long kLeastElements = 16'384;   // The same for elementwise work.
constexpr long kLargeLayer = 65'536;      // In weights.

const Routines* routines = &kBaseline;

struct Range {
  long begin, end;
};

long Size(Range range) { return range.end - range.begin; }

Range Part(long size, long parts, long index) { return {size * index / parts, size * (index + 1) / parts}; }

// A power of two.
long Parts(long most) {
  long parts = 1;
  while (2 * parts <= std::min(most, kMaxParts)) parts *= 2;
  return parts;
}

long Padded(long size) { return (size + 15) / 16 * 16; }

// Calls `visit(kind, layer, size)` for each array of parameters. Its gradient is `(gradients.*kind)[layer]`.
template <typename Visit>
void ForParameters(const Mlp& mlp, const Visit& visit) {
  for (int i = 0; i < mlp.layers; ++i) {
    visit(&Gradients::weights, i, mlp.widths[i] * mlp.widths[i + 1]);
    visit(&Gradients::biases, i, mlp.widths[i + 1]);
    if (!mlp.norms[i].scales) continue;
    visit(&Gradients::scales, i, mlp.widths[i + 1]);
    visit(&Gradients::shifts, i, mlp.widths[i + 1]);
  }
}

long Parameters(const Mlp& mlp) {
  long total = 0;
  ForParameters(mlp, [&](auto, int, long size) { total += Padded(size); });
  return total;
}

// Each part reads all weights and writes a gradient for them, so parts grow in number more slowly than the rows do.
long RowParts(const Mlp& mlp, long rows) {
  const long products = rows * Parameters(mlp);
  const long wanted = std::max<long>(2, std::sqrt(products / kLeastProducts / 2));
  return Parts(std::min({wanted, products / kLeastProducts, std::max(rows / 64, std::min(rows / 16, 2L))}));
}

// Room that begins on a cache line.
float* Reserve(std::vector<float>& storage, size_t size) {
  if (storage.size() < size + 16) storage.resize(size + 16);
  return storage.data() + -reinterpret_cast<uintptr_t>(storage.data()) % 64 / 4;
}

float* Scratch(const Mlp& mlp) {
  thread_local std::vector<float> storage;
  return Reserve(storage, 2 * kTileRows * *std::max_element(mlp.widths + 1, mlp.widths + 1 + mlp.layers));
}

// `wanted`, with the gradients of the parameters going to `room`.
Gradients Redirected(const Mlp& mlp, Gradients wanted, float* room) {
  ForParameters(mlp, [&](auto kind, int layer, long size) { (wanted.*kind)[layer] = room, room += Padded(size); });
  return wanted;
}

// Calls `task(part, gradients)`, each with gradients of its own for the parameters, and adds those up in order.
template <typename Task>
void SumOverParts(const Mlp& mlp, long parts, const Gradients& wanted, const Task& task) {
  thread_local std::vector<float> storage;
  const long size = Parameters(mlp);
  const bool has_partial_sums = wanted.weights[0] && parts > 1;
  float* room = has_partial_sums ? Reserve(storage, (parts - 1) * size) : nullptr;
  const auto of_part = [&](long part) {
    return room && part ? Redirected(mlp, wanted, room + (part - 1) * size) : wanted;
  };
  ParallelFor(parts, [&](long part) { task(part, of_part(part)); });
  if (!has_partial_sums) return;

  const long slices = Parts(size * (parts - 1) / kLeastElements);
  ParallelFor(slices, [&](long slice) {
    for (long part = 1; part < parts; ++part) {
      const Gradients partial = of_part(part);
      ForParameters(mlp, [&](auto kind, int layer, long count) {
        const auto [begin, end] = Part(count, slices, slice);
        routines->add((wanted.*kind)[layer] + begin, (partial.*kind)[layer] + begin, end - begin);
      });
    }
  });
}

// A lone layer with many weights is divided into blocks of its results, which need no partial sums.
bool IsLarge(const Mlp& mlp) {
  return mlp.layers == 1 && !mlp.masks[0] && !mlp.norms[0].scales && mlp.widths[0] * mlp.widths[1] >= kLargeLayer;
}

void ComputeBlocks(const Mlp& layer, long rows, const float* cotangents, const Gradients& wanted, Block::Of of) {
  const long height = of == Block::kWeights ? layer.widths[0] : rows, width = layer.widths[of != Block::kInputs];
  const long across = (width + kBlockSide - 1) / kBlockSide;
  // Each block copies its part of the right factor, which takes about as long as 10 of its rows.
  const long wanted_down = std::max(std::min(height / 128, 8 / across), across == 1 && height >= 64 ? 2L : 1L);
  const long down = std::max((height + kBlockSide - 1) / kBlockSide, wanted_down);
  ParallelFor(down * across, [&](long index) {
    thread_local std::vector<float> storage;
    const auto [begin, end] = Part(height, down, index / across);
    const long column = index % across * kBlockSide;
    const Block block{of, begin, end - begin, column, std::min(kBlockSide, width - column)};
    routines->block(layer, rows, cotangents, wanted, block, Reserve(storage, 2 * kBlockSide * kBlockSide));
  });
}

// Calls `task(part, begin, end)` for elementwise work on ranges of rows, and returns how many there were.
template <typename Task>
long ForRows(long rows, long width, const Task& task) {
  const long parts = Parts(std::min(rows * width / kLeastElements, rows / kStripRows));
  ParallelFor(parts, [&](long part) {
    const auto [begin, end] = Part(rows, parts, part);
    task(part, begin, end);
  });
  return parts;
}

// Calls `task(begin, end, sums)`, each with two rows of sums of its own, and adds those up in order.
template <typename Task>
const float* SumOverRows(long rows, long width, const Task& task) {
  thread_local std::vector<float> storage;
  const long size = Padded(2 * width);
  float* sums = Reserve(storage, kMaxParts * size);
  const long parts =
      ForRows(rows, width, [&](long part, long begin, long end) { task(begin, end, sums + part * size); });
  for (long part = 1; part < parts; ++part) routines->add(sums, sums + part * size, 2 * width);
  return sums;
}

void SetInverseStds(Normalization& norm) {
  thread_local std::vector<float> storage;
  float* results = Reserve(storage, norm.width);
  _Pragma("omp simd") for (long j = 0; j < norm.width; ++j) results[j] =
      1 / std::sqrt(norm.variances[j] + norm.epsilon);
  norm.inverse_stds = results;
}

// Windows overlap, so a part has whole images, and no two parts add to one pixel's gradient.
long ImageParts(const Mlp& layer, const Windows& windows) {
  return std::min(Parts(windows.count), RowParts(layer, windows.count * windows.PerImage()));
}

// Calls `visit(place in the images, place in the patches, size)` for each line of each of these windows.
template <typename Visit>
void ForRuns(const Windows& windows, Range rows, const Visit& visit) {
  const long across = windows.Across(), down = windows.Down();
  const long size = windows.side * windows.channels, pitch = windows.width * windows.channels;
  long x = rows.begin % across, y = rows.begin / across % down, image = rows.begin / across / down;
  for (long row = 0; row < Size(rows); ++row) {
    const long corner = (image * windows.height + y * windows.stride) * pitch + x * windows.stride * windows.channels;
    for (long line = 0; line < windows.side; ++line) {
      visit(corner + line * pitch, (row * windows.side + line) * size, size);
    }
    if (++x == across) x = 0, ++y;
    if (y == down) y = 0, ++image;
  }
}

// Calls `task(tile, rows, patches)` for the windows of these images, a few at a time. The tile is the layer with just
// those rows, whose inputs are the patches. They are filled only if `gathers`.
template <typename Task>
void ForTiles(const Mlp& layer, const Windows& windows, Range images, bool gathers, const Task& task) {
  thread_local std::vector<float> storage;
  float* patches = Reserve(storage, kTileRows * layer.widths[0]);
  Mlp tile = layer;
  tile.inputs = patches;
  const long end = images.end * windows.PerImage();
  for (long row = images.begin * windows.PerImage(); row < end; row += kTileRows) {
    const Range rows{row, std::min(row + kTileRows, end)};
    if (gathers) {
      ForRuns(windows, rows, [&](long in_images, long in_patches, long size) {
        std::copy_n(layer.inputs + in_images, size, patches + in_patches);
      });
    }
    tile.outputs[0] = layer.outputs[0] + row * layer.widths[1];
    tile.slopes[0] = layer.slopes[0] ? layer.slopes[0] + row * layer.widths[1] : nullptr;
    task(tile, rows, patches);
  }
}

// Calls `task(begin, end, scratch)` on whole sequences. Each part reads all weights at every step, so few rows go as
// two.
template <typename Task>
void ForSequences(const Recurrence& r, const Task& task) {
  const long products = r.steps * r.rows * r.size * r.width;
  const long parts = Parts(std::min(products / kLeastProducts, std::max(r.rows / 16, std::min(r.rows / 4, 2L))));
  ParallelFor(parts, [&](long part) {
    thread_local std::vector<float> storage;
    const auto [begin, end] = Part(r.rows, parts, part);
    task(begin, end, Reserve(storage, r.Room()));
  });
}

long ElementParts(const std::vector<SizedLeaf>& leaves) {
  long total = 0;
  for (const SizedLeaf& leaf : leaves) total += leaf.size;
  return Parts(total / kLeastElements);
}

}  // namespace

bool UseInstructionSet(const char* name) {
  const std::string_view wanted = name;
  const Routines* found = wanted == "baseline" ? &kBaseline : nullptr;
#ifdef __x86_64__
  if (wanted == "avx2" && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found = &kAvx2;
  if (wanted == "avx512" && __builtin_cpu_supports("avx512f")) found = &kAvx512;
#endif
  if (found) routines = found;
  return found;
}

void Forward(const Mlp& mlp, long rows) {
  if (IsLarge(mlp)) return ComputeBlocks(mlp, rows, nullptr, {}, Block::kOutputs);
  const long parts = RowParts(mlp, rows);
  ParallelFor(parts, [&mlp, rows, parts](long part) {
    const auto [begin, end] = Part(rows, parts, part);
    routines->forward(mlp, begin, end, Scratch(mlp));
  });
}

void Backward(const Mlp& mlp, long rows, const float* cotangents, const Gradients& wanted) {
  if (IsLarge(mlp)) {
    if (mlp.activated) {
      thread_local std::vector<float> storage;
      const long width = mlp.widths[1];
      float *kept = mlp.slopes[0] ? mlp.slopes[0] : mlp.outputs[0], *pulled = Reserve(storage, rows * width);
      ForRows(rows, width, [&](long, long begin, long end) {
        const long at = begin * width;
        routines->pull_back(mlp.activation, cotangents + at, kept + at, pulled + at, end * width - at);
      });
      cotangents = pulled;
    }
    if (wanted.weights[0]) ComputeBlocks(mlp, rows, cotangents, wanted, Block::kWeights);
    if (wanted.inputs) ComputeBlocks(mlp, rows, cotangents, wanted, Block::kInputs);
    return;
  }
  const long parts = RowParts(mlp, rows);
  SumOverParts(mlp, parts, wanted, [&](long part, const Gradients& own) {
    const auto [begin, end] = Part(rows, parts, part);
    routines->backward(mlp, cotangents, own, begin, end, Scratch(mlp));
  });
}

void Forward(const Mlp& layer, const Windows& windows) {
  const long parts = ImageParts(layer, windows);
  ParallelFor(parts, [&](long part) {
    ForTiles(layer, windows, Part(windows.count, parts, part), true,
             [](const Mlp& tile, Range rows, float*) { routines->forward(tile, 0, Size(rows), Scratch(tile)); });
  });
}

void Backward(const Mlp& layer, const Windows& windows, const float* cotangents, const Gradients& wanted) {
  const long parts = ImageParts(layer, windows), pixels = windows.height * windows.width * windows.channels;
  SumOverParts(layer, parts, wanted, [&](long part, Gradients own) {
    const Range images = Part(windows.count, parts, part);
    if (wanted.inputs) std::fill_n(wanted.inputs + images.begin * pixels, Size(images) * pixels, 0.0f);
    ForTiles(layer, windows, images, wanted.weights[0], [&](const Mlp& tile, Range rows, float* patches) {
      own.inputs = wanted.inputs ? patches : nullptr;  // The weights' gradient has read them by then.
      routines->backward(tile, cotangents + rows.begin * layer.widths[1], own, 0, Size(rows), Scratch(tile));
      own.accumulates = true;
      if (!wanted.inputs) return;
      ForRuns(windows, rows, [&](long in_images, long in_patches, long size) {
        routines->add(wanted.inputs + in_images, patches + in_patches, size);
      });
    });
  });
}

void Moments(const float* values, long rows, long width, float* means, float* variances) {
  const float* sums = SumOverRows(
      rows, width, [&](long begin, long end, float* own) { routines->sum_moments(values, width, begin, end, own); });
  const float share = 1.0f / rows;
  for (long j = 0; j < width; ++j) {
    const float offset = share * sums[j];
    means[j] = values[j] + offset, variances[j] = std::max(share * sums[width + j] - offset * offset, 0.0f);
  }
}

void Forward(Normalization norm, float* outputs) {
  SetInverseStds(norm);
  ForRows(norm.rows, norm.width,
          [&](long, long begin, long end) { routines->normalize_batch(norm, begin, end, outputs); });
}

void Backward(Normalization norm, const float* cotangents, float* of_inputs, float* of_scales, float* of_shifts) {
  SetInverseStds(norm);
  const float* sums = SumOverRows(norm.rows, norm.width, [&](long begin, long end, float* own) {
    thread_local std::vector<float> storage;
    routines->sum_cotangents(norm, cotangents, begin, end, of_inputs, own, Reserve(storage, kStripRows * norm.width));
  });
  std::copy_n(sums, norm.width, of_shifts);
  std::copy_n(sums + norm.width, norm.width, of_scales);
  ForRows(norm.rows, norm.width, [&](long, long begin, long end) {
    routines->pull_back_batch(norm, cotangents, norm.are_own ? sums : nullptr, begin, end, of_inputs);
  });
}

void Forward(const Recurrence& r) {
  ForSequences(r, [&](long begin, long end, float* scratch) { routines->recurrent_forward(r, begin, end, scratch); });
}

void Backward(const Recurrence& r, const RecurrenceGradients& gradients) {
  ForSequences(r, [&](long begin, long end, float* scratch) {
    routines->recurrent_backward(r, gradients, begin, end, scratch);
  });
}

float GradientNorm(const std::vector<SizedLeaf>& leaves) {
  const long parts = ElementParts(leaves);
  float sums[kMaxParts] = {}, total = 0;
  ParallelFor(parts, [&](long part) {
    for (const SizedLeaf& leaf : leaves) {
      const auto [begin, end] = Part(leaf.size, parts, part);
      sums[part] += routines->sum_of_squares(leaf.gradients + begin, end - begin);
    }
  });
  for (float sum : sums) total += sum;
  return std::sqrt(total);
}

void Adam(const AdamStep& step, const std::vector<SizedLeaf>& leaves) {
  const long parts = ElementParts(leaves);
  ParallelFor(parts, [&](long part) {
    for (const SizedLeaf& leaf : leaves) {
      const auto [begin, end] = Part(leaf.size, parts, part);
      routines->adam(step, leaf, begin, end);
    }
  });
}

void Threefry(const Draws& draws, long keys) {
  const long size = keys * draws.per_key, parts = Parts(4 * size / kLeastElements);
  ParallelFor(parts, [&](long part) {
    const auto [begin, end] = Part(size, parts, part);
    routines->threefry(draws, begin, end);
  });
}

}  // namespace jaxrl
