// What the library exports: the kernels as XLA FFI handlers, and their set-up. The Python files list the operands.
#include <cmath>

#include "kernels.h"
#include "operands.h"
#include "threads.h"

namespace jaxrl {
namespace {

class XlaThreads final : public Lender {
 public:
  explicit XlaThreads(ffi::ThreadPool threads) : threads_(threads) {}
  long Threads() const override { return threads_.num_threads(); }
  void Schedule(std::function<void()> work) override { threads_.Schedule(std::move(work)); }

 private:
  ffi::ThreadPool threads_;
};

// `bind(operands)` takes a member's arrays, and gives the function that does its work. Members differ only in where
// their data lies, so checking the first checks all.
template <typename Bind>
ffi::Error ForMembers(ffi::ThreadPool threads, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                      size_t own_axes, const Bind& bind) {
  Operands first(arguments, results, own_axes);
  const auto run_first = bind(first);
  if (ffi::Error error = first.Finish(); error.failure()) return error;
  XlaThreads lender(threads);
  ParallelFor(first.Members(), [&](long member) {
    if (member == 0) return run_first();
    Operands operands(arguments, results, own_axes, member);
    bind(operands)();
  });
  return ffi::Error::Success();
}

// A shape that owns its lengths.
struct Lengths {
  int64_t lengths[4];
  size_t axes;
  operator Shape() const { return Shape(lengths, axes); }
};

Lengths Matrix(long rows, long columns) { return {{rows, columns}, 2}; }
Lengths Row(long size) { return {{size}, 1}; }

long NextLength(Operands& operands, int axis, size_t axes = 2) {
  const Shape shape = operands.NextShape();
  const long length = shape.size() == axes ? shape[axis] : 0;
  operands.Require(length > 0, "an array is empty, or has the wrong number of axes");
  return length;
}

// With a stride it is one convolution, whose values and weights have four axes.
size_t OwnAxes(int64_t stride) { return stride ? 4 : 2; }

// The arguments that both passes begin with.
struct Network {
  Mlp mlp{};
  long rows = 0;
  Windows windows{};

  Network(Operands& operands, int64_t activation, int64_t layers, int64_t activated, int64_t stride, bool layer_norm,
          bool dropout) {
    const bool is_valid = layers >= 1 && layers <= (stride ? 1 : kMaxLayers) && activated >= layers - 1 &&
                          activated <= layers && activation >= 0 &&
                          activation < static_cast<int64_t>(Activation::kCount) && stride >= 0 && stride <= INT32_MAX;
    operands.Require(is_valid, "the layers, the activation or the stride are out of range");
    operands.Require(!stride || !(layer_norm || dropout), "a convolution has no LayerNorm or dropout");
    if (!is_valid) return;
    mlp.layers = layers, mlp.activated = activated, mlp.activation = static_cast<Activation>(activation);
    if (stride) {
      const auto length = [&](int axis) { return NextLength(operands, axis, 4); };
      windows = {length(0), length(1), length(2), length(3), 0, stride};
      mlp.inputs = operands.Argument(Values(0));
      windows.side = length(0), mlp.widths[0] = windows.side * windows.side * windows.channels;
      operands.Require(windows.side <= std::min(windows.height, windows.width), "the window is larger than the image");
    } else {
      rows = NextLength(operands, 0), mlp.widths[0] = NextLength(operands, 1);
      mlp.inputs = operands.Argument(Values(0));
    }
    for (int i = 0; i < mlp.layers; ++i) {
      mlp.widths[i + 1] = NextLength(operands, OwnAxes(stride) - 1, OwnAxes(stride));
      mlp.weights[i] = operands.Argument(Weights(i));
      mlp.biases[i] = operands.Argument(Row(mlp.widths[i + 1]));
    }
    for (int i = 0; layer_norm && i < mlp.activated; ++i) {
      mlp.norms[i].scales = operands.Argument(Row(mlp.widths[i + 1]));
      mlp.norms[i].shifts = operands.Argument(Row(mlp.widths[i + 1]));
    }
    for (int i = 0; dropout && i < mlp.activated; ++i) mlp.masks[i] = operands.Argument(Values(i + 1));
  }

  Lengths Values(int depth) const {
    if (!windows.stride) return Matrix(rows, mlp.widths[depth]);
    if (depth == 0) return {{windows.count, windows.height, windows.width, windows.channels}, 4};
    return {{windows.count, windows.Down(), windows.Across(), mlp.widths[1]}, 4};
  }

  Lengths Weights(int layer) const {
    if (!windows.stride) return Matrix(mlp.widths[layer], mlp.widths[layer + 1]);
    return {{windows.side, windows.side, windows.channels, mlp.widths[1]}, 4};
  }

  template <typename Take>
  void TakeResiduals(Take take) {
    for (int i = 0; i < mlp.layers; ++i) mlp.outputs[i] = take(Values(i + 1));
    const bool has_slopes = mlp.activation == Activation::kGelu || mlp.activation == Activation::kSilu;
    for (int i = 0; has_slopes && i < mlp.activated; ++i) mlp.slopes[i] = take(Values(i + 1));
    for (int i = 0; i < mlp.activated && mlp.norms[i].scales; ++i) {
      mlp.norms[i].standardized = take(Values(i + 1));
      mlp.norms[i].inverse_stds = take(Matrix(rows, 1));
    }
  }
};

ffi::Error HandleForward(ffi::ThreadPool threads, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                         int64_t activation, int64_t layers, int64_t activated, int64_t stride, bool layer_norm,
                         bool dropout, bool keeps_residuals) {
  return ForMembers(threads, arguments, results, OwnAxes(stride), [&](Operands& operands) {
    Network net(operands, activation, layers, activated, stride, layer_norm, dropout);
    if (keeps_residuals) {
      net.TakeResiduals([&](Shape shape) { return operands.Result(shape); });
    } else if (net.mlp.layers) {
      net.mlp.outputs[net.mlp.layers - 1] = operands.Result(net.Values(net.mlp.layers));
    }
    return [net] { net.windows.stride ? Forward(net.mlp, net.windows) : Forward(net.mlp, net.rows); };
  });
}

ffi::Error HandleBackward(ffi::ThreadPool threads, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                          int64_t activation, int64_t layers, int64_t activated, int64_t stride, bool layer_norm,
                          bool dropout, bool of_inputs, bool of_parameters) {
  return ForMembers(threads, arguments, results, OwnAxes(stride), [&](Operands& operands) {
    Network net(operands, activation, layers, activated, stride, layer_norm, dropout);
    net.TakeResiduals([&](Shape shape) { return operands.Argument(shape); });
    const float* cotangents = operands.Argument(net.Values(net.mlp.layers));
    Gradients wanted{};
    if (of_inputs) wanted.inputs = operands.Result(net.Values(0));
    for (int i = 0; of_parameters && i < net.mlp.layers; ++i) {
      wanted.weights[i] = operands.Result(net.Weights(i));
      wanted.biases[i] = operands.Result(Row(net.mlp.widths[i + 1]));
    }
    for (int i = 0; of_parameters && layer_norm && i < net.mlp.activated; ++i) {
      wanted.scales[i] = operands.Result(Row(net.mlp.widths[i + 1]));
      wanted.shifts[i] = operands.Result(Row(net.mlp.widths[i + 1]));
    }
    return [net, cotangents, wanted] {
      net.windows.stride ? Backward(net.mlp, net.windows, cotangents, wanted)
                         : Backward(net.mlp, net.rows, cotangents, wanted);
    };
  });
}

ffi::Error HandleMoments(ffi::ThreadPool threads, ffi::RemainingArgs arguments, ffi::RemainingRets results) {
  return ForMembers(threads, arguments, results, 2, [&](Operands& operands) {
    const long rows = NextLength(operands, 0), width = NextLength(operands, 1);
    const float* values = operands.Argument(Matrix(rows, width));
    float *means = operands.Result(Row(width)), *variances = operands.Result(Row(width));
    return [=] { Moments(values, rows, width, means, variances); };
  });
}

template <bool kIsBackward>
ffi::Error HandleBatchNorm(ffi::ThreadPool threads, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                           int64_t activation, double epsilon, bool are_own) {
  return ForMembers(threads, arguments, results, 2, [&](Operands& operands) {
    operands.Require(activation >= 0 && activation <= static_cast<int64_t>(Activation::kCount),
                     "the activation is out of range");
    const long rows = NextLength(operands, 0), width = NextLength(operands, 1);
    const auto row = [&] { return operands.Argument(Row(width)); };
    const Normalization norm{{rows, width, static_cast<Activation>(activation), operands.Argument(Matrix(rows, width)),
                              row(), row(), row(), nullptr},
                             row(),
                             float(epsilon),
                             are_own};
    float* values = operands.Result(Matrix(rows, width));
    if constexpr (kIsBackward) {
      const float* cotangents = operands.Argument(Matrix(rows, width));
      float *of_scales = operands.Result(Row(width)), *of_shifts = operands.Result(Row(width));
      return [=] { Backward(norm, cotangents, values, of_scales, of_shifts); };
    } else {
      return [=] { Forward(norm, values); };
    }
  });
}

// The arguments that both passes begin with.
struct Sequences : Recurrence {
  Sequences(Operands& operands, bool lstm) : Recurrence{} {
    is_lstm = lstm, steps = NextLength(operands, 0, 3), rows = NextLength(operands, 1, 3);
    size = NextLength(operands, 2, 3) / (3 + is_lstm), width = size * (3 + is_lstm);
    projected = operands.Argument(Gates());
    resets = operands.Argument(Matrix(steps, rows));
    weights = operands.Argument(Matrix(size, width));
  }

  Lengths Gates() const { return {{steps, rows, width}, 3}; }
  Lengths States() const { return {{steps, rows, size}, 3}; }
};

ffi::Error HandleRecurrentForward(ffi::ThreadPool threads, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                                  bool is_lstm, bool keeps_residuals) {
  return ForMembers(threads, arguments, results, 3, [&](Operands& operands) {
    Sequences r(operands, is_lstm);
    r.biases = operands.Argument(Row(r.width));
    for (int s = 0; s <= is_lstm; ++s) {
      r.initial[s] = operands.Argument(Matrix(r.rows, r.size)), r.states[s] = operands.Result(r.States());
    }
    if (keeps_residuals) r.products = operands.Result(r.Gates());
    for (int s = 0; keeps_residuals && s <= is_lstm; ++s) r.starts[s] = operands.Result(r.States());
    return [r] { Forward(r); };
  });
}

ffi::Error HandleRecurrentBackward(ffi::ThreadPool threads, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                                   bool is_lstm) {
  return ForMembers(threads, arguments, results, 3, [&](Operands& operands) {
    Sequences r(operands, is_lstm);
    r.products = operands.Argument(r.Gates());
    for (int s = 0; s <= is_lstm; ++s) r.starts[s] = operands.Argument(r.States());
    RecurrenceGradients of{{}, operands.Result(r.Gates()), operands.Result(r.Gates()), {}};
    for (int s = 0; s <= is_lstm; ++s) {
      of.states[s] = operands.Argument(r.States()), of.initial[s] = operands.Result(Matrix(r.rows, r.size));
    }
    return [r, of] { Backward(r, of); };
  });
}

ffi::Error HandleAdam(ffi::ThreadPool threads, ffi::RemainingArgs arguments, ffi::RemainingRets results, double b1,
                      double b2, double epsilon, bool clips) {
  return ForMembers(threads, arguments, results, 0, [&](Operands& operands) {
    const int32_t* count = operands.Argument<int32_t>({});
    std::vector<SizedLeaf> leaves(std::max<size_t>(operands.Arguments(), 3) / 4);
    const float *rate = operands.Argument(Row(leaves.size())), *max_norm = operands.Argument({});
    int32_t* new_count = operands.Result<int32_t>({});
    float* norm = operands.Result({});
    for (SizedLeaf& leaf : leaves) {
      const Shape shape = operands.NextShape();
      leaf = {{operands.Argument(shape), operands.Argument(shape), operands.Argument(shape), operands.Argument(shape),
               operands.Result(shape), operands.Result(shape), operands.Result(shape), rate ? rate++ : nullptr},
              Operands::Size(shape)};
    }
    return [=, leaves = std::move(leaves)] {
      const int32_t steps = *count + (*count < INT32_MAX);
      const auto correction = [steps](float decay) { return 1 - std::pow(decay, static_cast<float>(steps)); };
      const float length = GradientNorm(leaves);
      const float scale = clips ? *max_norm / std::max(length, *max_norm) : 1;  // std::max keeps a NaN that is first.
      Adam({scale, float(b1), float(1 - b1), float(b2), float(1 - b2), float(epsilon), 1 / correction(b1),
            1 / correction(b2)},
           leaves);
      *new_count = steps, *norm = length;
    };
  });
}

ffi::Error HandleThreefry(ffi::ThreadPool threads, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                          int64_t per_key, bool keeps_pairs) {
  return ForMembers(threads, arguments, results, 2, [&](Operands& operands) {
    const long keys = NextLength(operands, 0);
    operands.Require(per_key > 0 && per_key <= INT32_MAX, "the number of draws is out of range");
    const Draws draws{operands.Argument<uint32_t>(Matrix(keys, 2)), per_key, keeps_pairs,
                      operands.Result<uint32_t>(Matrix(keys, int64_t{int32_t(per_key)} * (1 + keeps_pairs)))};
    return [draws, keys] { Threefry(draws, keys); };
  });
}

auto BindArrays() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets(); }
auto BindBatchNorm() { return BindArrays().Attr<int64_t>("activation").Attr<double>("epsilon").Attr<bool>("are_own"); }
auto BindMlp() {
  return BindArrays()
      .Attr<int64_t>("activation")
      .Attr<int64_t>("layers")
      .Attr<int64_t>("activated")
      .Attr<int64_t>("stride")
      .Attr<bool>("layer_norm")
      .Attr<bool>("dropout");
}

}  // namespace
}  // namespace jaxrl

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxrl_mlp_forward, jaxrl::HandleForward, jaxrl::BindMlp().Attr<bool>("keeps_residuals"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxrl_mlp_backward, jaxrl::HandleBackward,
                              jaxrl::BindMlp().Attr<bool>("of_inputs").Attr<bool>("of_parameters"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxrl_moments, jaxrl::HandleMoments, jaxrl::BindArrays());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxrl_batch_norm_forward, jaxrl::HandleBatchNorm<false>, jaxrl::BindBatchNorm());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxrl_batch_norm_backward, jaxrl::HandleBatchNorm<true>, jaxrl::BindBatchNorm());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxrl_recurrent_forward, jaxrl::HandleRecurrentForward,
                              jaxrl::BindArrays().Attr<bool>("is_lstm").Attr<bool>("keeps_residuals"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxrl_recurrent_backward, jaxrl::HandleRecurrentBackward,
                              jaxrl::BindArrays().Attr<bool>("is_lstm"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxrl_adam, jaxrl::HandleAdam,
    jaxrl::BindArrays().Attr<double>("b1").Attr<double>("b2").Attr<double>("eps").Attr<bool>("clips"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxrl_threefry, jaxrl::HandleThreefry,
                              jaxrl::BindArrays().Attr<int64_t>("per_key").Attr<bool>("keeps_pairs"));
extern "C" bool jaxrl_use_instruction_set(const char* name) { return jaxrl::UseInstructionSet(name); }
extern "C" void jaxrl_set_threads(int count, bool borrows) { jaxrl::SetThreads(count, borrows); }
#pragma GCC visibility pop
