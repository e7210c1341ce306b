// Just enough JSON to read plans and calls, so that the package needs nothing but libtorch.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace torchplan {

// Whatever is malformed, or not of the type that is asked for, throws Error.
class Json {
 public:
  static Json parse(std::string_view text);

  bool is_null() const { return kind_ == Kind::kNull; }
  bool is_text() const { return kind_ == Kind::kText; }
  // An object's member, or an array's item. One that is not there is null.
  const Json& operator[](std::string_view key) const;
  const Json& at(std::size_t index) const;
  const std::vector<Json>& items() const;  // of an array or an object; null has none
  const std::string& key() const { return key_; }

  // Null gives the fallback.
  std::string text(std::string_view fallback = "") const;
  double number(double fallback = 0) const;
  std::int64_t integer(std::int64_t fallback = 0) const;
  bool flag(bool fallback = false) const;
  std::vector<std::int64_t> integers() const;

 private:
  enum class Kind { kNull, kFlag, kNumber, kText, kArray, kObject };
  class Parser;

  bool is(Kind kind, const char* name) const;

  Kind kind_ = Kind::kNull;
  double number_ = 0;
  std::string text_, key_;
  std::vector<Json> items_;
};

}  // namespace torchplan
