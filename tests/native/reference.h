// The ops in plain double-precision loops, each with a bound on the error that int16 may add.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "ops.h"

namespace foveal::testing {

using Doubles = std::vector<double>;

// Of a dot product, as a share of |a||b|. tests/ops/test_conformance.py derives these.
constexpr double kRounding = 8e-5;
constexpr double kAlignedRounding = 2 * 0.5 * 16 / 46300;  // where equal elements all round the same way

template <class A, class B>
double dot(const A* a, const B* b, int64_t count) {
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += static_cast<double>(a[i]) * b[i];
  return sum;
}

template <class T>
double length(const T* x, int64_t count) {
  return std::sqrt(dot(x, x, count));
}

inline Doubles normalized(const float* x, int64_t width, const Norm& norm) {
  Doubles y(x, x + width);
  if (!norm.weight) return y;
  double mean = 0;
  for (double value : y) mean += norm.centered ? value / width : 0;
  for (double& value : y) value -= mean;
  const double deviation = std::sqrt(dot(y.data(), y.data(), width) / width + norm.eps);
  for (int64_t i = 0; i < width; ++i)
    y[i] = y[i] / deviation * norm.weight[i] + (norm.bias ? norm.bias[i] : 0);
  return y;
}

inline Doubles rotated(const Doubles& x, const float* rotation) {
  if (!rotation) return x;
  Doubles y(x.size());
  for (size_t i = 0, half = x.size() / 2; i < half; ++i) {
    y[i] = x[i] * rotation[i] - x[half + i] * rotation[half + i];
    y[half + i] = x[half + i] * rotation[i] + x[i] * rotation[half + i];
  }
  return y;
}

inline double activated(Activation activation, double x) {
  switch (activation) {
    case Activation::kSilu:
      return x / (1 + std::exp(-x));
    case Activation::kGelu:
      return x / 2 * std::erfc(-x / std::sqrt(2.));
    case Activation::kGeluTanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    case Activation::kQuickGelu:
      return x / (1 + std::exp(-1.702 * x));
    default:
      return x;
  }
}

// Compares attention's outputs with the reference, one head of one query at a time.
class AttentionCheck {
 public:
  // `keys` holds those that the query sees; the values lie in the same order.
  void add(const Doubles& query, std::span<const Doubles> keys, Rows<const float> values,
           const float* actual) {
    const int dim = query.size();
    // A cached value has one scale, so beside a spike its rounding errors grow with the root of its size.
    usual_ = 4e-4 * std::sqrt(std::max(1., dim / 256.));
    Doubles scores, mixed(dim);
    double longest_key = 0, largest_value = 0, total = 0;
    for (const Doubles& key : keys) {
      scores.push_back(dot(query.data(), key.data(), dim) / std::sqrt(dim));
      longest_key = std::max(longest_key, length(key.data(), dim));
    }
    const double peak = *std::max_element(scores.begin(), scores.end());
    for (size_t key = 0; key < keys.size(); ++key) {
      const double p = std::exp(scores[key] - peak);
      const float* value = values[key];
      total += p;
      for (int i = 0; i < dim; ++i) {
        mixed[i] += p * value[i];
        largest_value = std::max<double>(largest_value, std::abs(value[i]));
      }
    }
    // A score that errs by e moves the output by at most 2e max|v|; rounding p and v adds 5e-4 max|v|.
    const double score_error = kRounding * length(query.data(), dim) * longest_key / std::sqrt(dim);
    for (int i = 0; i < dim; ++i) {
      const double expected = mixed[i] / total, error = std::abs(actual[i] - expected);
      within_bounds_ &= error <= (2 * score_error + 5e-4) * largest_value;
      errors_ += error * error;
      squares_ += expected * expected;
    }
  }

  // The worst-case bound is loose for random inputs, so they are also held to the usual error.
  bool passed() const { return within_bounds_ && std::sqrt(errors_) < usual_ * std::sqrt(squares_); }

 private:
  bool within_bounds_ = true;
  double errors_ = 0, squares_ = 0, usual_ = 0;
};

}  // namespace foveal::testing
