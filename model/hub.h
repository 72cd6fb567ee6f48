// Finds a model's files: in a folder, in the Hugging Face cache, or by downloading them into that cache.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace turnout {

struct HubOptions {
  // Reads HF_HOME, HF_HUB_CACHE, HF_ENDPOINT, HF_TOKEN, HF_HUB_OFFLINE and SSL_CERT_FILE, with the defaults
  // of huggingface_hub.
  static HubOptions FromEnvironment();

  std::filesystem::path cache;
  std::string endpoint = "https://huggingface.co";
  std::string token;    // Sent to the endpoint's host and to no other.
  std::string ca_file;  // Empty for libcurl's default.
  bool offline = false;
  bool show_progress = true;  // On standard error.
};

struct ModelFiles {
  std::filesystem::path folder;
  std::string repository;  // Empty for a local folder.
  std::string commit;      // Likewise. "repository@commit" names exactly these files.
};

// The first phase. `model` is a folder, "owner/name" or "owner/name@revision". Afterwards the folder has the
// configuration, the tokenizer and the index of the weights, but perhaps no weights. A model that is in the
// cache needs no network.
absl::StatusOr<ModelFiles> ResolveModel(std::string_view model, const HubOptions& options);

// The second phase: downloads model.safetensors, or the shards that the index names, unless they are there
// already. If `wants_tensor` is set, shards that hold no wanted tensor are left out.
absl::Status FetchWeights(const ModelFiles& files, const HubOptions& options,
                          const std::function<bool(std::string_view name)>& wants_tensor = nullptr);

}  // namespace turnout
