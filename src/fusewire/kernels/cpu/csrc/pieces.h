// A list of tensors as one run of elements, shared evenly among threads whatever the tensors' sizes.
#pragma once

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <numeric>

#include "binding.h"
#include "threads.h"

namespace fusewire {

using Arrays = std::vector<Array>;

struct Piece {
  std::size_t tensor;
  Index start, count;

  template <class Element>
  Element* of(const Arrays& arrays) const {
    return arrays[tensor] ? arrays[tensor].as<Element>() + start : nullptr;
  }
};

class Pieces {
 public:
  explicit Pieces(const Arrays& tensors)
      : tensors_(tensors),
        shares_(std::accumulate(tensors.begin(), tensors.end(), Index(0),
                                [](Index sum, const Array& tensor) { return sum + tensor.size; }),
                1) {
    for (const Array& tensor : tensors) tensor.expect("a tensor", tensor.size);
  }

  int shares() const { return shares_.count(); }

  // Calls `body(share, piece, typed)`, where `typed` is a null pointer to the tensor's elements.
  template <class Body>
  void run(Body body) const {
    shares_.run([&](int share, Range range) {
      Index first = 0;
      for (std::size_t tensor = 0; tensor < tensors_.size(); first += tensors_[tensor++].size) {
        const Index end = std::min(range.end - first, tensors_[tensor].size);
        for (Index start = std::max<Index>(range.begin - first, 0); start < end; start += kMostElements) {
          const Piece piece{tensor, start, std::min(kMostElements, end - start)};
          with_floating_type(tensors_[tensor].type, [&](auto typed) { body(share, piece, typed); });
        }
      }
    });
  }

 private:
  // A piece is summed in float32, and the pieces in float64.
  static constexpr Index kMostElements = 256 * kLanes;

  const Arrays& tensors_;
  Shares shares_;
};

// The sum of squares, and whether any value is not finite. Each thread's has a cache line to itself.
struct alignas(64) Statistics {
  double squares = 0;
  bool faulty = false;

  struct Running {
    Vec squares{}, faults{};

    void add(Vec value) {
      squares = fma(value, value, squares);
      faults = fma(value, Vec{}, faults);
    }
  };

  void add(const Running& piece) {
    squares += add_lanes(piece.squares);
    faulty |= any(piece.faults != piece.faults);
  }

  static std::pair<double, bool> total(const std::vector<Statistics>& parts) {
    std::pair<double, bool> all;
    for (const Statistics& part : parts) all = {all.first + part.squares, all.second || part.faulty};
    return all;
  }
};

}  // namespace fusewire
