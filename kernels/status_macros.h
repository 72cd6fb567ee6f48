// Early returns for absl::Status and absl::StatusOr.
#pragma once

#include <utility>

#include "absl/status/status.h"

#define RETURN_IF_ERROR(expression)                                         \
  do {                                                                      \
    if (absl::Status status_ = (expression); !status_.ok()) return status_; \
  } while (false)

#define TURNOUT_JOIN_TOKENS(a, b) a##b
#define TURNOUT_JOIN(a, b) TURNOUT_JOIN_TOKENS(a, b)

#define ASSIGN_OR_RETURN(target, ...)                                                         \
  auto TURNOUT_JOIN(result_, __LINE__) = (__VA_ARGS__);                                       \
  if (!TURNOUT_JOIN(result_, __LINE__).ok()) return TURNOUT_JOIN(result_, __LINE__).status(); \
  target = *std::move(TURNOUT_JOIN(result_, __LINE__))
