#include "words.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <stdexcept>

namespace torchplan {
namespace {

constexpr double kLargest = 0x1p44;  // of an integer, so that a product of few cannot overflow
constexpr int kLargestExponent = 9999;

Index integer_in(std::string_view digits) {
  Index value = 0;
  const auto [end, fault] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  if (fault != std::errc() || end != digits.data() + digits.size())
    malformed("a number is not one");
  return value;
}

double number_in(std::string_view word) {
  const std::size_t mark = word.find('p');
  if (mark == word.npos) return double(integer_in(word));
  const Index exponent =
      std::clamp<Index>(integer_in(word.substr(mark + 1)), -kLargestExponent, kLargestExponent);
  return std::ldexp(double(integer_in(word.substr(0, mark))), int(exponent));
}

// As Python has them.
double apply(std::string_view name, double a, double b) {
  if (name == "add") return a + b;
  if (name == "sub") return a - b;
  if (name == "mult") return a * b;
  if (name == "floordiv") return std::floor(a / b);
  if (name == "mod") return a - b * std::floor(a / b);
  if (name == "div") return a / b;
  if (name == "pow") return std::pow(a, b);
  if (name == "max") return std::max(a, b);
  if (name == "min") return std::min(a, b);
  if (name == "eq") return a == b;
  if (name == "lt") return a < b;
  if (name == "floor") return std::floor(a);
  if (name == "ceil") return std::ceil(a);
  if (name == "trunc") return std::trunc(a);
  if (name == "require") return a;
  malformed("an operator is unknown");
}

}  // namespace

void malformed(const std::string& cause) { throw std::invalid_argument(cause); }

Words::Words(std::string_view text) {
  for (std::size_t at = 0; (at = text.find_first_not_of(" \n", at)) != text.npos;) {
    const std::string_view word = text.substr(at, text.find_first_of(" \n", at) - at);
    at += word.size();
    if (word[0] == '$') {
      words_.push_back({Kind::kSize, double(integer_in(word.substr(1)))});
    } else if (word[0] == '-' || (word[0] >= '0' && word[0] <= '9')) {
      words_.push_back({Kind::kNumber, number_in(word)});
    } else {
      words_.push_back({Kind::kName, double(names_.size())});
      names_.emplace_back(word);
    }
  }
}

Reader Reader::with(const std::vector<double>& sizes) const {
  Reader copy = *this;
  copy.sizes_ = &sizes;
  return copy;
}

const Words::Word& Reader::next() {
  if (at_end()) malformed("it is cut short");
  return words_->words_[at_++];
}

double Reader::real() {
  const auto [kind, value] = next();
  if (kind == Words::Kind::kNumber) return value;
  if (kind == Words::Kind::kName) malformed("a name stands for a number");
  if (value < 0 || value >= double(sizes_->size())) malformed("a size is unknown");
  return (*sizes_)[std::size_t(value)];
}

Index Reader::integer() {
  const double value = real();
  if (!(std::abs(value) <= kLargest) || value != double(Index(value)))
    malformed("a number is not whole, or too large");
  return Index(value);
}

Index Reader::below(Index end) {
  const Index value = integer();
  if (value < 0 || value >= end) malformed("a number is out of its range");
  return value;
}

Index Reader::length() { return below(Index(words_->words_.size() - at_)); }

std::string_view Reader::name() {
  const auto [kind, value] = next();
  if (kind != Words::Kind::kName) malformed("a number stands for a name");
  return words_->names_[std::size_t(value)];
}

Reader Reader::section() {
  const Index count = length();
  const Reader first = *this;
  at_ += count;
  return first;
}

std::optional<std::vector<double>> Reader::evaluate(std::vector<double> values) {
  Reader own = with(values);
  bool holds = true;
  for (Index left = own.length(); left > 0; --left) {
    const std::string_view name = own.name();
    const double a = own.real(), b = own.real();
    values.push_back(apply(name, a, b));
    holds = holds && (name != "require" || a != 0);
  }
  const std::vector<double> results = own.list([&] { return own.real(); });
  at_ = own.at_;
  return holds ? std::optional(results) : std::nullopt;
}

}  // namespace torchplan
