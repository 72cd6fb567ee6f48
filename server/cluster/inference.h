// The public service as a plain C++ interface, which the gRPC service and the HTTP gateway both call.
#pragma once

#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "turnout/v1/inference.pb.h"

namespace turnout {

// The start of the message for a prompt that is too long. Clients such as LiteLLM look for these words.
inline constexpr std::string_view kContextOverflow = "This model's maximum context length is";

// An INVALID_ARGUMENT about one field. The message starts with the field's name in single quotes.
inline absl::Status FieldError(std::string_view field, std::string_view problem) {
  return absl::InvalidArgumentError(absl::StrCat("'", field, "' ", problem));
}

// The largest HTTP body or gRPC message that the server reads.
inline constexpr int kMaxRequestBytes = 32 << 20;

// An admitted request. Its methods may be called from any thread. Destroying it cancels the work.
class Generation {
 public:
  struct Update {
    std::vector<v1::GenerateResponse> responses;
    bool last = false;
    absl::Status status;  // On the last update: how the request ended.
  };
  using Reader = std::function<void(Update)>;

  virtual ~Generation() = default;

  // Calls `reader` once, with all that has not been read yet, as soon as there is something. That may be at
  // once or on another thread, so it must not block. One read at a time, and none after the last update.
  virtual void Read(Reader reader) = 0;
  // Stops the work. Unless it has ended already, it ends with CANCELLED.
  virtual void Cancel() = 0;
};

// The methods are those of turnout/v1/inference.proto, and may be called from any thread. `authorization` is
// the header's value, or empty.
class Inference {
 public:
  enum class Delivery { kWhole, kStreamed };

  virtual ~Inference() = default;

  // These three take time in proportion to their input, so keep them off threads that do I/O.
  virtual absl::StatusOr<std::unique_ptr<Generation>> Generate(std::string_view authorization,
                                                               const v1::GenerateRequest& request,
                                                               Delivery delivery) = 0;
  virtual absl::StatusOr<v1::TokenizeResponse> Tokenize(std::string_view authorization,
                                                        const v1::TokenizeRequest& request) = 0;
  virtual absl::StatusOr<v1::DetokenizeResponse> Detokenize(std::string_view authorization,
                                                            const v1::DetokenizeRequest& request) = 0;

  virtual absl::StatusOr<v1::Model> GetModel(std::string_view authorization,
                                             const v1::GetModelRequest& request) = 0;
  virtual absl::StatusOr<v1::Cluster> GetCluster(std::string_view authorization,
                                                 const v1::GetClusterRequest& request) = 0;

  // The check that every method makes, for refusing a stranger before parsing the request.
  virtual absl::Status Authenticate(std::string_view authorization) const = 0;
  // OK if requests can be served, and otherwise UNAVAILABLE with the reason.
  virtual absl::Status Readiness() const = 0;
};

}  // namespace turnout
