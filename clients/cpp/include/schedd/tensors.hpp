// A job's inputs and outputs.
#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "segment.hpp"

namespace schedd {

using Json = nlohmann::ordered_json;  // the order of a model's tensors has a meaning
using Shape = std::vector<size_t>;

// The 16 bits of an IEEE half, for which C++17 has no type.
struct Float16 {
  uint16_t bits;
};

template <class T>
std::string dtype_of() {
  if constexpr (std::is_same_v<T, bool>) {
    return "bool";
  } else if constexpr (std::is_same_v<T, Float16>) {
    return "float16";
  } else {
    static_assert(std::is_arithmetic_v<T> && sizeof(T) <= 8, "a tensor holds plain numbers");
    static_assert(!std::is_same_v<T, char>, "char has no fixed sign: use uint8_t or int8_t");
    const auto kind = std::is_floating_point_v<T> ? "float" : std::is_signed_v<T> ? "int" : "uint";
    return kind + std::to_string(8 * sizeof(T));
  }
}

namespace detail {

// The product of the sizes, times `unit`.
inline size_t product(const Shape& shape, size_t unit = 1) {
  for (const auto size : shape)
    if (__builtin_mul_overflow(unit, size, &unit))
      throw std::length_error("the shape is too large");
  return unit;
}

inline size_t item_bytes(const std::string& dtype) {
  const auto digits = dtype.find_first_of("0123456789");
  return digits == std::string::npos ? 1 : std::stoul(dtype.substr(digits)) / 8;
}

inline size_t aligned(size_t offset) { return (offset + 255) / 256 * 256; }

class Doorbell;

}  // namespace detail

// A row-major array that the daemon reads in place. Copies of this object share its memory.
template <class T>
class SharedArray {
 public:
  T* data() const { return reinterpret_cast<T*>(segment_->memory() + offset_); }
  size_t size() const { return detail::product(shape_); }
  const Shape& shape() const { return shape_; }
  T* begin() const { return data(); }
  T* end() const { return data() + size(); }
  T& operator[](size_t index) const { return data()[index]; }

  // One row along the first axis, such as a frame of a ring.
  SharedArray slice(size_t index) const {
    if (shape_.empty() || index >= shape_[0]) throw std::out_of_range("there is no such slice");
    const Shape rest(shape_.begin() + 1, shape_.end());
    return {segment_, rest, offset_ + index * detail::product(rest, sizeof(T))};
  }

 private:
  friend class Client;
  friend class Input;
  SharedArray(std::shared_ptr<detail::Segment> segment, Shape shape, size_t offset)
      : segment_(std::move(segment)), shape_(std::move(shape)), offset_(offset) {}

  std::shared_ptr<detail::Segment> segment_;
  Shape shape_;
  size_t offset_;
};

class Input {
 public:
  template <class T>
  Input(const SharedArray<T>& array) : Input(array.data(), array.shape()) {
    segment_ = array.segment_;
  }

  // It is copied to shared memory in the call, so it must last until then.
  template <class T>
  Input(const T* data, Shape shape)
      : dtype_(dtype_of<T>()),
        shape_(std::move(shape)),
        data_(reinterpret_cast<const char*>(data)),
        bytes_(detail::product(shape_, sizeof(T))) {}

  template <class T>
  Input(std::vector<T> values, Shape shape) : Input(values.data(), std::move(shape)) {
    if (bytes_ != values.size() * sizeof(T))
      throw std::invalid_argument(std::to_string(values.size()) + " values do not fill the shape " +
                                  Json(shape_).dump());
    owned_ = std::make_shared<std::vector<T>>(std::move(values));  // they stay where they are
  }

  // Text is UTF-8.
  Input(const char* text) : text_(text) {}
  Input(const std::string& text) : text_(text) {}
  Input(const std::vector<std::string>& texts) : text_(texts) {}

  // The bytes of a JPEG, PNG or WAV file, which the daemon decodes. They must last until the call.
  static Input file(const void* bytes, size_t size) {
    Input input(static_cast<const uint8_t*>(bytes), {size});
    input.dtype_ = "file";
    return input;
  }

 private:
  friend class Client;
  friend class detail::Doorbell;

  // Whether the daemon can read it in place, for the client whose segments have that prefix.
  bool lies_under(const std::string& prefix) const {
    return segment_ && segment_->prefix == prefix && segment_->exists();
  }
  size_t offset() const { return static_cast<size_t>(data_ - segment_->memory()); }

  Json text_;
  std::string dtype_;
  Shape shape_;
  const char* data_ = nullptr;
  size_t bytes_ = 0;
  std::shared_ptr<detail::Segment> segment_;
  std::shared_ptr<void> owned_;
};

using Inputs = std::map<std::string, Input>;

// It has its own copy of the values. Asking for them as another type throws `Error`.
class Output {
 public:
  const std::string& dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  size_t size() const { return detail::product(shape_); }

  template <class T>
  const T* data() const {
    expect(dtype_of<T>());
    return reinterpret_cast<const T*>(bytes_.get());
  }

  template <class T>
  std::vector<T> values() const {
    return std::vector<T>(data<T>(), data<T>() + size());
  }

  // In row-major order.
  const std::vector<std::string>& texts() const {
    expect("string");
    return texts_;
  }

  const std::string& text() const {
    if (texts().size() != 1) throw Error(name_ + " is not one text: call texts()");
    return texts_[0];
  }

 private:
  friend class Client;
  friend class detail::Doorbell;

  // Its values are yet to be filled in.
  Output(std::string name, std::string dtype, Shape shape)
      : name_(std::move(name)), dtype_(std::move(dtype)), shape_(std::move(shape)) {
    allocate();
  }

  Output(std::string name, const Json& reply, const detail::Segment& segment)
      : name_(std::move(name)) {
    const auto& value = reply.at("outputs").at(name_);
    if (value.is_object()) {
      value.at("dtype").get_to(dtype_);
      value.at("shape").get_to(shape_);
      const auto size = allocate();
      segment.read(bytes_.get(), size, value.value("offset", size_t{0}));
      return;
    }
    dtype_ = "string";
    add_texts(value, 0);
    if (texts_.empty()) reply.at("shapes").at(name_).get_to(shape_);
  }

  size_t allocate() {
    const auto size = detail::product(shape_, detail::item_bytes(dtype_));
    bytes_.reset(new char[size]);
    return size;
  }

  void add_texts(const Json& value, size_t depth) {
    if (value.is_string()) return texts_.push_back(value.get<std::string>());
    if (shape_.size() == depth) shape_.push_back(value.size());
    for (const auto& each : value) add_texts(each, depth + 1);
  }

  void expect(const std::string& wanted) const {
    if (wanted != dtype_) throw Error(name_ + " is " + dtype_ + ", and was read as " + wanted);
  }

  std::string name_, dtype_;
  Shape shape_;
  std::shared_ptr<char[]> bytes_;
  std::vector<std::string> texts_;
};

struct Timing {
  double queue_ms = 0, run_ms = 0, paused_ms = 0, total_ms = 0, transit_ms = 0;
  bool late = false;             // it ran although its deadline had passed
  std::optional<uint64_t> step;  // how many steps this client's state has taken, this one included
};

struct Result {
  std::map<std::string, Output> outputs;
  Timing timing;

  Output operator[](const std::string& name) && { return std::as_const(*this)[name]; }

  const Output& operator[](const std::string& name) const& {
    if (const auto found = outputs.find(name); found != outputs.end()) return found->second;
    std::string names;
    for (const auto& each : outputs) names += (names.empty() ? "" : ", ") + each.first;
    throw Error("there is no output '" + name + "': choose from " + names);
  }
};

}  // namespace schedd
