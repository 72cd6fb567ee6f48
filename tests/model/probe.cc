// Runs a model on the token ids of standard input, and writes every position's f32 logits to standard output.
//
//   model_probe FOLDER DEVICE WEIGHTS KV [PICKS_FILE]
#include <cstdio>
#include <fstream>
#include <iostream>
#include <iterator>

#include "absl/status/status_macros.h"
#include "absl/strings/str_join.h"
#include "tests/model/sequence_runner.h"
#include "tools/cli/device.h"

namespace turnout {
namespace {

// Runs the experts as another worker would, and writes a line for each routed layer: its number, then its
// picks.
class RecordingExperts final : public Experts {
 public:
  RecordingExperts(const Model& model, Workspace& workspace, const char* path)
      : model_(model), workspace_(workspace), file_(path) {}

  bool IsLocal() const override { return false; }

  absl::StatusOr<std::unique_ptr<Ticket>> Dispatch(Workspace& workspace, int layer) override {
    Backend& backend = model_.backend();
    RoutedRows routed;
    RETURN_IF_ERROR(backend.ExportRouted(workspace, routed));
    if (model_.spec().layers[layer].ffn.routed)
      file_ << layer << ' ' << absl::StrJoin(routed.picks, " ") << '\n';
    RETURN_IF_ERROR(backend.ImportRouted(workspace_, routed));
    backend.RunExperts(workspace_, model_.ops().layers[layer].experts);
    outputs_.resize(routed.rows.size() * routed.top_k);
    RETURN_IF_ERROR(backend.ExportOutputs(workspace_, outputs_));
    return nullptr;
  }

  absl::Status Combine(Workspace& workspace, std::unique_ptr<Ticket>) override {
    return model_.backend().ImportOutputs(workspace, outputs_);
  }

 private:
  const Model& model_;
  Workspace& workspace_;
  std::ofstream file_;
  std::vector<std::byte> outputs_;
};

absl::Status Probe(const char* folder, const char* device, const char* weights, const char* kv,
                   const char* picks) {
  const std::vector<int32_t> tokens(std::istream_iterator<int32_t>(std::cin), {});
  ModelOptions options = {.context = static_cast<int>(tokens.size())};
  ASSIGN_OR_RETURN(options.weights, ParseWeightFormat(weights));
  ASSIGN_OR_RETURN(options.kv, ParseKvFormat(kv));
  ASSIGN_OR_RETURN(const auto backend, MakeBackend(device, /*threads=*/2));
  ASSIGN_OR_RETURN(const auto model, Model::Load(folder, options, *backend));
  ASSIGN_OR_RETURN(const auto workspace,
                   backend->CreateWorkspace(model->WorkspaceShapeFor({options.context, 1, 1})));
  std::unique_ptr<Experts> experts = std::make_unique<LocalExperts>(*model);
  if (picks != nullptr) experts = std::make_unique<RecordingExperts>(*model, *workspace, picks);
  ASSIGN_OR_RETURN(const std::vector<float> logits, SequenceLogits(*model, *experts, tokens));
  std::fwrite(logits.data(), sizeof(float), logits.size(), stdout);
  return absl::OkStatus();
}

}  // namespace
}  // namespace turnout

int main(int argc, char** argv) {
  const absl::Status status =
      argc == 5 || argc == 6
          ? turnout::Probe(argv[1], argv[2], argv[3], argv[4], argv[5])
          : absl::InvalidArgumentError("usage: model_probe FOLDER DEVICE WEIGHTS KV [PICKS_FILE]");
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
