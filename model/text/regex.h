// The regular expressions of tokenizer.json, which are written for Oniguruma, run on PCRE2's compiler.
#pragma once

#include <cstddef>
#include <memory>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace turnout {

// Thread-safe.
class Regex {
 public:
  static absl::StatusOr<Regex> Compile(std::string_view pattern, bool literal = false);

  // Visits the byte range of each match in `text`, which must be valid UTF-8, and stops at an error.
  absl::Status ForEachMatch(std::string_view text,
                            absl::FunctionRef<absl::Status(size_t begin, size_t end)> visit) const;

 private:
  struct Program;

  std::shared_ptr<const Program> program_;
};

}  // namespace turnout
