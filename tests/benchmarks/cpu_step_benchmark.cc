// Times whole steps of the CPU back end on random weights, with no server around them.
#include <algorithm>
#include <chrono>
#include <memory>
#include <numeric>
#include <random>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "kernels/cpu/cpu_backend.h"
#include "model/forward.h"

namespace turnout {
namespace {

constexpr std::string_view kUsage =
    "usage: cpu_step_benchmark MODEL_FOLDER WEIGHTS KV THREADS SEQUENCESxROWSxCONTEXT...\n"
    "Each sequence of a step has ROWS new tokens after CONTEXT cached ones.";

using Clock = std::chrono::steady_clock;

double SecondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

struct StepShape {
  int sequences = 0;
  int rows = 0;
  int context = 0;

  int pages_each() const { return CeilDiv(context + rows, kPageTokens); }
};

absl::StatusOr<StepShape> ParseStepShape(std::string_view text) {
  const std::vector<std::string_view> parts = absl::StrSplit(text, 'x');
  StepShape shape;
  if (parts.size() != 3 || !absl::SimpleAtoi(parts[0], &shape.sequences) ||
      !absl::SimpleAtoi(parts[1], &shape.rows) || !absl::SimpleAtoi(parts[2], &shape.context) ||
      shape.sequences < 1 || shape.rows < 1 || shape.context < 0) {
    return absl::InvalidArgumentError(absl::StrCat(text, " is not SEQUENCESxROWSxCONTEXT"));
  }
  return shape;
}

Batch MakeBatch(const ModelSpec& spec, const StepShape& shape, std::mt19937& random) {
  Batch batch;
  for (int i = 0; i < shape.sequences; ++i) {
    std::vector<int32_t> pages(shape.pages_each());
    std::iota(pages.begin(), pages.end(), i * shape.pages_each());
    batch.sequences.push_back({i * shape.rows, shape.rows, shape.context, {spec.windows.size(), pages}});
    batch.samples.push_back({.row = (i + 1) * shape.rows - 1, .temperature = 1, .top_k = 40, .noise = 0.5F});
  }
  batch.tokens.resize(shape.sequences * shape.rows);
  for (int32_t& token : batch.tokens) token = static_cast<int32_t>(random() % spec.vocab);
  return batch;
}

// Untouched pages all map to one page of zeros, which would never leave the processor's cache. Projecting
// without the rest of the layer writes them at a fraction of the cost of real steps.
absl::Status FillCaches(const Model& model, const KvCaches& caches, const StepShape& shape,
                        std::mt19937& random) {
  if (shape.context == 0) return absl::OkStatus();
  Backend& backend = model.backend();
  const Batch batch = MakeBatch(model.spec(), {shape.sequences, shape.context + shape.rows, 0}, random);
  const StepLimits limits{static_cast<int>(batch.tokens.size()), shape.sequences, shape.sequences};
  ASSIGN_OR_RETURN(const auto workspace, backend.CreateWorkspace(model.WorkspaceShapeFor(limits)));
  backend.Begin(*workspace, batch, /*repeatable=*/false);
  backend.Embed(*workspace, model.ops().embed);
  for (size_t layer = 0; layer < caches.size(); ++layer) {
    AttentionOp attention = model.ops().layers[layer].attention;
    attention.cache = caches[layer].get();
    backend.Project(*workspace, attention);
  }
  return absl::OkStatus();
}

absl::Status TimeSteps(const Model& model, const StepShape& shape) {
  const std::vector<int> pages(model.spec().windows.size(), shape.sequences * shape.pages_each());
  ASSIGN_OR_RETURN(const KvCaches caches, model.CreateKvCaches(pages));
  LocalExperts experts(model);
  const StepLimits limits{shape.sequences * shape.rows, shape.sequences, shape.sequences};
  ASSIGN_OR_RETURN(const auto pass, ForwardPass::Create(model, caches, experts, limits));
  std::mt19937 random;
  RETURN_IF_ERROR(FillCaches(model, caches, shape, random));

  std::vector<double> seconds;
  for (const auto start = Clock::now(); seconds.size() < 3 || SecondsSince(start) < 1;) {
    const Batch batch = MakeBatch(model.spec(), shape, random);
    const auto step_start = Clock::now();
    RETURN_IF_ERROR(pass->Run(batch));
    RETURN_IF_ERROR(pass->Finish().status());
    seconds.push_back(SecondsSince(step_start));
  }
  std::ranges::sort(seconds);
  const double median = seconds[seconds.size() / 2];
  absl::PrintF("%3d x %3d after %4d: median %8.2f ms, best %8.2f ms, %6.0f tok/s\n", shape.sequences,
               shape.rows, shape.context, 1e3 * median, 1e3 * seconds[0],
               shape.sequences * shape.rows / median);
  return absl::OkStatus();
}

absl::Status Run(std::span<char*> args) {
  int threads = 0;
  if (args.size() < 5 || !absl::SimpleAtoi(args[3], &threads)) return absl::InvalidArgumentError(kUsage);
  ModelOptions options{.context = 1, .synthetic_weights = true};
  ASSIGN_OR_RETURN(options.weights, ParseWeightFormat(args[1]));
  ASSIGN_OR_RETURN(options.kv, ParseKvFormat(args[2]));
  std::vector<StepShape> shapes;
  for (const char* text : args.subspan(4)) {
    ASSIGN_OR_RETURN(shapes.emplace_back(), ParseStepShape(text));
    options.context = std::max(options.context, shapes.back().pages_each() * kPageTokens);
  }
  ASSIGN_OR_RETURN(const auto backend, MakeCpuBackend(threads));
  const auto start = Clock::now();
  ASSIGN_OR_RETURN(const auto model, Model::Load(args[0], options, *backend));
  absl::PrintF("%s: loaded in %.2f s\n", backend->Info().device, SecondsSince(start));
  for (const StepShape& shape : shapes) RETURN_IF_ERROR(TimeSteps(*model, shape));
  return absl::OkStatus();
}

}  // namespace
}  // namespace turnout

int main(int argc, char** argv) {
  const absl::Status status = turnout::Run(std::span(argv, argc).subspan(1));
  if (!status.ok()) absl::FPrintF(stderr, "%s\n", status.message());
  return status.ok() ? 0 : 1;
}
