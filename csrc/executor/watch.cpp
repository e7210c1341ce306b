#include "watch.h"

#include <algorithm>
#include <atomic>

namespace torchplan {
namespace {

constexpr Index kLineBytes = 64, kPieceLines = 2048;
constexpr Index kFewLines = 1024;  // which one thread reads in the time that others take to start
constexpr std::size_t kRun = 8;    // pieces that a thread takes at a time

}  // namespace

std::uint64_t Watch::Piece::checksum() const {
  return offsets ? checksum_at(data, width, offsets, count)
                 : kernels->checksum(data, count * width);
}

void Watch::Piece::prefetch() const {
  const char* first = offsets ? reinterpret_cast<const char*>(offsets) : data;
  for (Index line = 0; line < 4; ++line) __builtin_prefetch(first + line * kLineBytes);
}

Watch::Watch(const KernelSet& kernels, const void* data, Index width, const Index* offsets,
             Index count)
    : lines_(offsets ? count : count * width / kLineBytes + 1) {
  const Index most = offsets ? kPieceLines : kPieceLines * kLineBytes / width;
  for (Index at = 0; at < count; at += most) {
    const char* first = static_cast<const char*>(data) + (offsets ? 0 : at * width);
    Piece piece = {
        &kernels, first, offsets ? offsets + at : nullptr, width, std::min(most, count - at), 0};
    piece.expected = piece.checksum();
    pieces_.push_back(piece);
  }
}

void Watch::add(const Watch& other) {
  pieces_.insert(pieces_.end(), other.pieces_.begin(), other.pieces_.end());
  lines_ += other.lines_;
}

bool Watch::unchanged(Threads threads) const {
  struct Job {
    const std::vector<Piece>& pieces;
    std::atomic<std::size_t> next{0};
    std::atomic<bool> changed{false};
  } job{pieces_};
  const Threads::Body check = [](Index, Index, void* context) {
    auto& [pieces, next, changed] = *static_cast<Job*>(context);
    for (std::size_t first; (first = next.fetch_add(kRun)) < pieces.size();) {
      const std::size_t end = std::min(first + kRun, pieces.size());
      for (std::size_t at = first; at < end; ++at) pieces[at].prefetch();
      for (std::size_t at = first; at < end; ++at) {
        if (pieces[at].checksum() != pieces[at].expected) changed = true;
      }
    }
  };
  if (lines_ < kFewLines || !threads.parallel_for ||
      threads.parallel_for(0, threads.count, 1, check, &job)) {
    check(0, 1, &job);
  }
  return !job.changed;
}

}  // namespace torchplan
