// The kernel table of docs/performance.md. Usage: cuda_kernel_benchmark SHAPES_FOLDER
#include <cstdio>
#include <optional>
#include <string>

#include "kernels/cuda/cuda_backend.h"
#include "tests/benchmarks/step_timer.h"

namespace turnout {
namespace {

constexpr double kSeconds = 0.04;

void Print(const std::string& model, const std::string& work, double microseconds) {
  std::printf("%-28s %-44s %9.1f us\n", model.c_str(), work.c_str(), microseconds);
  std::fflush(stdout);
}

void Attend(Backend& backend, Workspace& w, const LayerOps& layer) { backend.Attend(w, layer.attention); }
void Project(Backend& backend, Workspace& w, const LayerOps& layer) { backend.Project(w, layer.attention); }

std::unique_ptr<Model> LoadShape(Backend& backend, const std::filesystem::path& folder,
                                 ModelOptions options) {
  options.context = 32768;
  options.synthetic_weights = true;
  return Model::Load(folder, options, backend).value();
}

void TimeLayers(Backend& backend, const std::filesystem::path& folder, std::optional<WeightFormat> weights) {
  const auto model = LoadShape(backend, folder, {.weights = weights});
  const std::string name =
      folder.filename().string() + " " + std::string(weights ? Name(*weights) : "as shipped");
  const int layers = model->spec().layers.size();
  for (const Load& load : {Load{1}, Load{8}, Load{64}, Load{512, 1, 32}, Load{8, 1024, 1024}}) {
    const std::string tokens = std::to_string(load.sequences * load.rows);
    StepTimer timer(*model, load.rows > 1 ? 8 : layers, load);
    Print(name, "MoE layer, tokens: " + tokens, timer.LayerMicroseconds(StepTimer::MoeLayer, kSeconds));
    Print(name, "QKV projection, tokens: " + tokens, timer.LayerMicroseconds(Project, kSeconds));
    if (load.rows == 1) {
      Print(name, "decode step, streams: " + tokens,
            timer.StepMicroseconds(*timer.NewWorkspace(), StepTimer::WholeLayer, true, kSeconds));
    }
  }
}

void TimeAttention(Backend& backend, const std::filesystem::path& folder, KvFormat kv) {
  const auto model = LoadShape(backend, folder, {.kv = kv, .experts = ExpertSet{}});
  for (const Load& load : {Load{1, 1, 256}, Load{1, 1, 1024}, Load{1, 1, 32768}, Load{64, 1, 4096},
                           Load{8, 1024, 1024}, Load{1, 8192, 8192}}) {
    Print(folder.filename().string() + " " + std::string(Name(kv)) + " KV",
          (load.rows == 1 ? "decode attention, " : "prefill attention, ") + std::to_string(load.sequences) +
              " x " + std::to_string(load.context),
          StepTimer(*model, load.context <= 1024 && load.rows == 1 ? 48 : 8, load)
              .LayerMicroseconds(Attend, kSeconds));
  }
}

}  // namespace
}  // namespace turnout

int main(int argc, char** argv) {
  using turnout::KvFormat;
  using turnout::WeightFormat;
  CHECK_EQ(argc, 2) << "usage: cuda_kernel_benchmark SHAPES_FOLDER";
  const std::filesystem::path shapes = argv[1];
  const auto backend = turnout::MakeCudaBackend(0).value();
  std::puts(backend->Info().device.c_str());
  turnout::TimeLayers(*backend, shapes / "gpt-oss-20b", std::nullopt);
  for (const WeightFormat format : {WeightFormat::kInt4, WeightFormat::kBf16}) {
    turnout::TimeLayers(*backend, shapes / "qwen3-30b", format);
  }
  for (const KvFormat kv : {KvFormat::kBf16, KvFormat::kInt8})
    turnout::TimeAttention(*backend, shapes / "qwen3-30b", kv);
}
