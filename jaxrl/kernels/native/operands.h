// The arrays of an FFI call, taken in order and checked, so that a kernel never touches memory that is not theirs.
#pragma once

#include <algorithm>
#include <string>

#include "xla/ffi/api/ffi.h"

namespace jaxrl {

namespace ffi = xla::ffi;
using Shape = ffi::Span<const int64_t>;

// Every array begins with the same batch axes, one for each `vmap`. This gives the data of one member of that batch.
class Operands {
 public:
  // The batch axes are those of the first argument, less its `own_axes`.
  Operands(ffi::RemainingArgs arguments, ffi::RemainingRets results, size_t own_axes, long member = 0)
      : arguments_(arguments), results_(results), member_(member) {
    const Shape first = Dimensions(0);
    Require(first.size() >= own_axes, "the first argument has too few axes");
    if (!error_) batch_ = Shape(first.begin(), first.size() - own_axes);
  }

  long Members() const { return Size(batch_); }
  size_t Arguments() const { return arguments_.size(); }

  // Of the next argument, without the batch axes.
  Shape NextShape() const {
    const Shape all = Dimensions(next_argument_);
    return all.size() < batch_.size() ? Shape() : Shape(all.begin() + batch_.size(), all.size() - batch_.size());
  }

  template <typename T = float>
  T* Argument(Shape shape) {
    const auto buffer = arguments_.get<ffi::AnyBuffer>(next_argument_++);
    return Data<T>(buffer.has_value() ? &*buffer : nullptr, shape);
  }

  template <typename T = float>
  T* Result(Shape shape) {
    auto buffer = results_.get<ffi::AnyBuffer>(next_result_++);
    return Data<T>(buffer.has_value() ? &**buffer : nullptr, shape);
  }

  void Require(bool condition, const char* error) {
    if (!condition && !error_) error_ = error;
  }

  // Call this once all arrays have been taken, and before using any.
  ffi::Error Finish() {
    Require(next_argument_ == arguments_.size() && next_result_ == results_.size(), "there are too many arrays");
    return error_ ? ffi::Error::InvalidArgument(std::string("jaxrl's kernel: ") + error_ + ".") : ffi::Error::Success();
  }

  static long Size(Shape shape) {
    long size = 1;
    for (int64_t length : shape) size *= length;
    return size;
  }

 private:
  Shape Dimensions(size_t index) const {
    const auto buffer = arguments_.get<ffi::AnyBuffer>(index);
    return buffer.has_value() ? buffer->dimensions() : Shape();
  }

  template <typename T>
  T* Data(const ffi::AnyBuffer* buffer, Shape shape) {
    Require(buffer, "an array is missing");
    if (error_) return nullptr;
    const Shape all = buffer->dimensions();
    constexpr auto dtype = std::is_floating_point_v<T> ? ffi::F32 : std::is_signed_v<T> ? ffi::S32 : ffi::U32;
    Require(buffer->element_type() == dtype, "an array has the wrong dtype");
    Require(all.size() == batch_.size() + shape.size() && std::equal(batch_.begin(), batch_.end(), all.begin()) &&
                std::equal(shape.begin(), shape.end(), all.begin() + batch_.size()),
            "an array has the wrong shape");
    return error_ ? nullptr : static_cast<T*>(buffer->untyped_data()) + member_ * Size(shape);
  }

  ffi::RemainingArgs arguments_;
  ffi::RemainingRets results_;
  Shape batch_;
  long member_;
  size_t next_argument_ = 0, next_result_ = 0;
  const char* error_ = nullptr;
};

}  // namespace jaxrl
