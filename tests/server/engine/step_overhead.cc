// Times the host's share of a step (planning, lowering, committing and events) over a device that does
// nothing.
#include <deque>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/synchronization/blocking_counter.h"
#include "absl/time/clock.h"
#include "tests/server/engine/test_layout.h"

namespace turnout {
namespace {

// Presents itself as a GPU that has a recording of every step.
class IdleBackend final : public Backend {
 public:
  explicit IdleBackend(int64_t& steps) : steps_(steps) {}

  BackendInfo Info() const override {
    return {.step_rows = 8192, .step_samples = 1024, .asynchronous = true};
  }
  std::optional<int64_t> FreeDeviceBytes() const override { return int64_t{64} << 30; }
  int64_t KvPageBytes(const KvShape&) const override { return 768 << 10; }

  absl::StatusOr<std::unique_ptr<Matrix>> LoadMatrix(const MatrixSource&) override {
    return std::make_unique<Matrix>();
  }
  absl::StatusOr<std::unique_ptr<Vector>> LoadVector(std::span<const float>) override {
    return std::make_unique<Vector>();
  }
  absl::StatusOr<std::unique_ptr<KvCache>> CreateKvCache(const KvShape&, int) override {
    return std::make_unique<KvCache>();
  }
  absl::StatusOr<std::unique_ptr<Workspace>> CreateWorkspace(const WorkspaceShape&) override {
    return std::make_unique<Workspace>();
  }

  bool Begin(Workspace&, const Batch& batch, bool) override {
    ++steps_;
    samples_.push_back(batch.samples.size());
    return false;
  }
  absl::StatusOr<std::vector<SampleResult>> Finish(Workspace&) override {
    std::vector<SampleResult> results(samples_.front());
    samples_.pop_front();
    return results;
  }

  void Embed(Workspace&, const EmbedOp&) override {}
  void Project(Workspace&, const AttentionOp&) override {}
  void Attend(Workspace&, const AttentionOp&) override {}
  void Output(Workspace&, const OutputOp&) override {}
  void Route(Workspace&, const RouteOp&) override {}
  void RunExperts(Workspace&, const ExpertsOp&) override {}
  void Combine(Workspace&, const CombineOp&) override {}
  void SampleTokens(Workspace&, const SampleOp&) override {}
  void End(Workspace&) override {}
  absl::Status ExportRouted(Workspace&, RoutedRows&) override { return absl::OkStatus(); }
  absl::Status ImportRouted(Workspace&, const RoutedRows&) override { return absl::OkStatus(); }
  absl::Status ExportOutputs(Workspace&, std::span<std::byte>) override { return absl::OkStatus(); }
  absl::Status ImportOutputs(Workspace&, std::span<const std::byte>) override { return absl::OkStatus(); }
  absl::StatusOr<std::vector<float>> ReadLogits(Workspace&) override { return std::vector<float>(); }

 private:
  int64_t& steps_;
  std::deque<size_t> samples_;
};

void Measure(int streams, int prompt_tokens, int output_tokens) {
  const TinyModel model;
  LayoutOptions options = model.Options();
  options.engine = {};
  options.model.context = prompt_tokens + output_tokens;
  int64_t steps = 0;
  const std::unique_ptr<TokenBackend> engine =
      *StartLayout(options, [&](const std::string&, int) { return std::make_unique<IdleBackend>(steps); });
  std::vector<TokenRequest> requests(streams);
  for (int id = 0; id < streams; ++id) {
    requests[id] = RandomRequest(id, prompt_tokens, output_tokens);
    requests[id].id = id + 1;
  }
  absl::BlockingCounter unfinished(streams);
  engine->SetSink([&](const std::vector<TokenEvent>& events) {
    for (const TokenEvent& event : events) {
      if (event.id == 0) {
        // Submitted on the engine's own thread, they all arrive before the first step.
        for (TokenRequest& request : requests) engine->Submit(std::move(request));
      } else if (event.finish != FinishReason::kNone) {
        unfinished.DecrementCount();
      }
    }
  });

  const absl::Time start = absl::Now();
  engine->Submit(RandomRequest(0, 1, 0));
  unfinished.Wait();
  const double microseconds = absl::ToDoubleMicroseconds(absl::Now() - start);
  engine->SetSink(nullptr);
  absl::PrintF("%4d streams, %6d tokens in, %4d out: %4d steps of %.1f us\n", streams, prompt_tokens,
               output_tokens, steps, microseconds / static_cast<double>(steps));
}

}  // namespace
}  // namespace turnout

int main() {
  turnout::Measure(1, 1000, 1000);
  turnout::Measure(1, 100'000, 1000);
  turnout::Measure(64, 1000, 1000);
  turnout::Measure(1024, 1000, 1000);
}
