// The text in which programs are written: words with spaces between them.
//
//   -12       an integer
//   3p-2      a real number, here 3 * 2^-2
//   $4        one of a call's sizes
//   direct    a name
//
// A struct is its fields in order. A list is its length and its items, and so is what is optional.
// Whatever is malformed throws std::invalid_argument.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "../core.h"

namespace torchplan {

[[noreturn]] void malformed(const std::string& cause);

class Words {
 public:
  explicit Words(std::string_view text);

 private:
  friend class Reader;
  enum class Kind { kNumber, kSize, kName };
  struct Word {
    Kind kind;
    double value;  // or the position of the size or the name
  };

  std::vector<Word> words_;
  std::vector<std::string> names_;
};

// A position in some words, which must outlive it. So must `sizes`.
class Reader {
 public:
  Reader(const Words& words, const std::vector<double>& sizes) : words_(&words), sizes_(&sizes) {}

  Reader with(const std::vector<double>& sizes) const;
  bool at_end() const { return at_ == words_->words_.size(); }

  double real();
  Index integer();
  Index below(Index end);  // and not negative
  Index length();          // of a list
  std::string_view name();

  // Gives a reader at the first of a list of any words, and moves past them.
  Reader section();

  template <class Read>
  auto list(Read read) {
    std::vector<decltype(read())> items;
    for (Index left = length(); left > 0; --left) items.push_back(read());
    return items;
  }

  // Reads a list of formulas, each an operator and two numbers, in which $0 and on are `given` and
  // then the earlier results. A list of numbers follows, which it gives. The operator `require`
  // makes it give nothing, unless its first number is other than zero.
  std::optional<std::vector<double>> evaluate(std::vector<double> given);

 private:
  const Words::Word& next();

  const Words* words_;
  const std::vector<double>* sizes_;
  std::size_t at_ = 0;
};

}  // namespace torchplan
