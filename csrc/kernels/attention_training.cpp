// Attention with dropout, and attention's gradients. A task is one head of keys. It takes a block
// of queries at a time, with their weights for all keys, so nothing of the forward pass is saved.
#include "../training.h"
#include "attention.h"
#include "kernels.h"
#include "lanes.h"
#include "transpose.h"

namespace torchplan::TORCHPLAN_ISA {
namespace {

constexpr Index kQueries = 16 * kTileRows;

using Matrix = Pixels<float>;

Pixels<const float> read_only(Matrix matrix) { return {matrix.data, matrix.stride}; }

void copy_rows(Pixels<const float> from, Matrix to, Index rows, Index columns) {
  for (Index row = 0; row < rows; ++row) {
    for_each_vector(columns, [&](Index at, Index count) __attribute__((always_inline)) {
      store_up_to(to.data + row * to.stride + at,
                  load_up_to(from.data + row * from.stride + at, count), count);
    });
  }
}

// One of gemm.h's products, for any number of columns.
template <class Multiply>
void by_panels(Multiply multiply, Pixels<const float> a, Index rows, Matrix b, Index columns,
               Index depth, Matrix c, bool adds) {
  for (Index at = 0; at < columns; at += kPanelWidth) {
    multiply(a, rows, {b.data + at, b.stride}, min(columns - at, kPanelWidth), depth,
             {c.data + at, c.stride}, adds);
  }
}

// A thread's matrices. The columns that only fill up a vector are zero in those that are copied in.
class Head {
 public:
  Head(const AttentionShape& s, const AttentionOperands& operands, AttentionDropout dropout,
       float* memory)
      : s_(s), operands_(operands), dropout_(dropout), start_(memory) {
    const Index queries = min(s.queries, kQueries), widest = max(s.depth, s.value_depth);
    keys_ = take(s.keys, s.depth), values_ = take(s.keys, s.value_depth);
    keys_across_ = take(s.depth, s.keys), values_across_ = take(s.value_depth, s.keys);
    queries_ = take(queries, s.depth), grads_ = take(queries, s.value_depth);
    grad_keys_ = take(s.keys, s.depth), grad_values_ = take(s.keys, s.value_depth);
    results_ = take(queries, widest);
    weights_ = take(queries, s.keys), grad_weights_ = take(queries, s.keys);
  }

  Index floats() const { return used_; }
  void clear() const { __builtin_memset(start_, 0, used_ * sizeof(float)); }

  void forward(Index batch, Index key_head) const {
    transposed(rows_of(operands_.key, batch, key_head), s_.depth, keys_across_);
    copy_rows(rows_of(operands_.value, batch, key_head), values_, s_.keys, s_.value_depth);
    for_each_block(batch, key_head, [&](Index head, Range queries, Index keys) {
      for (Index row = 0; row < queries.size() && dropout_.keep.data; ++row)
        drop(weights_.data + row * weights_.stride, batch, head, queries.begin + row, keys);
      by_panels(multiply_rows, read_only(weights_), queries.size(), values_, s_.value_depth, keys,
                results_, false);
      copy_rows(read_only(results_), rows_of(operands_.output, batch, head, queries.begin),
                queries.size(), s_.value_depth);
    });
  }

  void backward(Index batch, Index key_head, const AttentionGradients& grads) const {
    transposed(rows_of(operands_.key, batch, key_head), s_.depth, keys_across_);
    transposed(rows_of(operands_.value, batch, key_head), s_.value_depth, values_across_);
    copy_rows(rows_of(operands_.key, batch, key_head), keys_, s_.keys, s_.depth);
    __builtin_memset(grad_keys_.data, 0, (results_.data - grad_keys_.data) * sizeof(float));
    for_each_block(batch, key_head, [&](Index head, Range queries, Index keys) {
      const Index rows = queries.size();
      copy_rows(rows_of(grads.output, batch, head, queries.begin), grads_, rows, s_.value_depth);
      by_panels(multiply_rows, read_only(grads_), rows, values_across_, keys, s_.value_depth,
                grad_weights_, false);
      for (Index row = 0; row < rows; ++row) {
        float *weights = weights_.data + row * weights_.stride,
              *grad = grad_weights_.data + row * grad_weights_.stride;
        if (dropout_.keep.data) drop(grad, batch, head, queries.begin + row, keys);
        through_softmax(weights, grad, keys);
        if (dropout_.keep.data) drop(weights, batch, head, queries.begin + row, keys);
      }
      by_panels(multiply_transposed, read_only(weights_), keys, grads_, s_.value_depth, rows,
                grad_values_, true);
      by_panels(multiply_transposed, read_only(grad_weights_), keys, queries_, s_.depth, rows,
                grad_keys_, true);
      by_panels(multiply_rows, read_only(grad_weights_), rows, keys_, s_.depth, keys, results_,
                false);
      copy_rows(read_only(results_), rows_of(grads.query, batch, head, queries.begin), rows,
                s_.depth);
    });
    copy_rows(read_only(grad_keys_), rows_of(grads.key, batch, key_head), s_.keys, s_.depth);
    copy_rows(read_only(grad_values_), rows_of(grads.value, batch, key_head), s_.keys,
              s_.value_depth);
  }

 private:
  Matrix take(Index rows, Index columns) {
    const Matrix matrix = {start_ ? start_ + used_ : nullptr, stagger(columns)};
    used_ += rows * matrix.stride;
    return matrix;
  }

  void transposed(Pixels<const float> from, Index columns, Matrix to) const {
    transpose_block(from.data, from.stride, to.data, to.stride, s_.keys, columns);
  }

  // Calls body(head, queries, the keys that they may see), with their weights made.
  template <class Body>
  void for_each_block(Index batch, Index key_head, Body body) const {
    const Index group = s_.heads / s_.key_heads, blocks = ceil_div(s_.queries, kQueries);
    for (Index at = 0; at < group * blocks; ++at) {
      const Index head = key_head * group + at / blocks;
      const Range queries = part({0, s_.queries}, at % blocks, blocks);
      const Index keys = s_.causal ? min(queries.end, s_.keys) : s_.keys;
      copy_rows(rows_of(operands_.query, batch, head, queries.begin), queries_, queries.size(),
                s_.depth);
      by_panels(multiply_rows, read_only(queries_), queries.size(), keys_across_, keys, s_.depth,
                weights_, false);
      for (Index row = 0; row < queries.size(); ++row)
        softmax(weights_.data + row * weights_.stride, batch, head, queries.begin + row, keys);
      body(head, queries, keys);
    }
  }

  void softmax(float* row, Index batch, Index head, Index query, Index keys) const {
    const Index seen = s_.causal ? min(query + 1, keys) : keys;
    const auto& [allowed, bias] = std::pair(operands_.allowed, operands_.bias);
    Vec highest = splat(kLowestScore), sum = {};
    for (Index at = 0; at < keys; at += kLanes) {
      Vec score = load(row + at) * s_.scale;
      if (bias.data) score += load_up_to(rows_of(bias, batch, head, query).data + at, keys - at);
      if (allowed.data) {
        const Vec flags = where_kept(rows_of(allowed, batch, head, query).data + at, keys - at, 1);
        score += flags == 0 ? splat(kHidden) : Vec{};
      }
      score = first_lanes(splat(1), seen - at) == 0 ? splat(kHidden) : score;
      store(row + at, score), highest = at_least(highest, score);
    }
    highest = largest(highest);
    for (Index at = 0; at < keys; at += kLanes) {
      const Vec weight = weight_of(load(row + at) - highest);
      store(row + at, weight), sum += weight;
    }
    const Vec share = share_of(total(sum));
    for (Index at = 0; at < keys; at += kLanes) store(row + at, load(row + at) * share);
  }

  // From the gradient of the weights to that of the products of queries and keys.
  void through_softmax(const float* weights, float* grad, Index keys) const {
    Vec level = {};
    for (Index at = 0; at < keys; at += kLanes)
      level += first_lanes(load(weights + at) * load(grad + at), keys - at);
    level = total(level);
    for (Index at = 0; at < keys; at += kLanes)
      store(grad + at, load(weights + at) * (load(grad + at) - level) * s_.scale);
  }

  void drop(float* row, Index batch, Index head, Index query, Index keys) const {
    const bool* keep = rows_of(dropout_.keep, batch, head, query).data;
    for (Index at = 0; at < keys; at += kLanes)
      store(row + at, load(row + at) * where_kept(keep + at, keys - at, dropout_.scale));
  }

  const AttentionShape& s_;
  const AttentionOperands& operands_;
  const AttentionDropout dropout_;
  float* const start_;
  Index used_ = 0;
  Matrix keys_, values_, keys_across_, values_across_, queries_, grads_;
  Matrix grad_keys_, grad_values_, results_, weights_, grad_weights_;
};

Index workspace_size(const AttentionShape& s, int threads) {
  return min(threads, s.batch * s.key_heads) * Head(s, {}, {}, nullptr).floats();
}

template <class Body>
void for_each_head(const AttentionShape& s, const AttentionOperands& operands,
                   AttentionDropout dropout, Threads threads, Body body) {
  const Index each = workspace_size(s, 1), heads = s.batch * s.key_heads;
  const Index tasks = min(heads, 4 * threads.count);
  for_each_task(threads, tasks, [&](Index task, Index worker) {
    const Head head(s, operands, dropout, operands.workspace + worker * each);
    head.clear();
    const Range mine = part({0, heads}, task, tasks);
    for (Index at = mine.begin; at < mine.end; ++at) body(head, at / s.key_heads, at % s.key_heads);
  });
}

void forward(const AttentionShape& s, const AttentionOperands& operands, AttentionDropout dropout,
             Threads threads) {
  for_each_head(s, operands, dropout, threads,
                [](const Head& head, Index batch, Index at) { head.forward(batch, at); });
}

void backward(const AttentionShape& s, const AttentionOperands& operands, AttentionDropout dropout,
              const AttentionGradients& grads, Threads threads) {
  for_each_head(s, operands, dropout, threads,
                [&](const Head& head, Index batch, Index at) { head.backward(batch, at, grads); });
}

}  // namespace

const AttentionTrainingKernel kAttentionTraining = {workspace_size, forward, backward};

}  // namespace torchplan::TORCHPLAN_ISA
