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
  const long parts = RowParts(mlp, rows);
  ParallelFor(parts, [&mlp, rows, parts](long part) {
    const auto [begin, end] = Part(rows, parts, part);
    routines->forward(mlp, begin, end, Scratch(mlp));
  });
}

void Backward(const Mlp& mlp, long rows, const float* cotangents, const Gradients& wanted) {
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
