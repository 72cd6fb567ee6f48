// Times chosen operations of a model with synthetic weights, through the Backend interface.
#pragma once

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <functional>
#include <memory>
#include <vector>

#include "absl/log/check.h"
#include "model/model.h"

namespace turnout {

// Each sequence brings `rows` tokens, which end at position `context`.
struct Load {
  int sequences = 1;
  int rows = 1;
  int context = 256;
};

class StepTimer {
 public:
  // Issues some of a layer's operations.
  using LayerWork = std::function<void(Backend&, Workspace&, const LayerOps&)>;

  static void WholeLayer(Backend& backend, Workspace& w, const LayerOps& layer) {
    backend.Project(w, layer.attention);
    backend.Attend(w, layer.attention);
    backend.Output(w, layer.output);
    MoeLayer(backend, w, layer);
  }

  static void MoeLayer(Backend& backend, Workspace& w, const LayerOps& layer) {
    backend.Route(w, layer.route);
    backend.RunExperts(w, layer.experts);
    backend.Combine(w, layer.combine);
  }

  // Uses the model's first `layers` layers, and fills their caches with real keys and values.
  StepTimer(const Model& model, int layers, const Load& load)
      : model_(model),
        backend_(model.backend()),
        load_(load),
        layers_(model.ops().layers.begin(), model.ops().layers.begin() + layers) {
    for (LayerOps& layer : layers_) {
      const KvShape shape = {model.options().kv, layer.attention.heads.kv_heads,
                             layer.attention.heads.head_dim};
      caches_.push_back(backend_.CreateKvCache(shape, load.sequences * Pages()).value());
      layer.attention.cache = caches_.back().get();
    }
    const int together = std::clamp(8192 / load.context, 1, load.sequences);
    const auto w =
        backend_.CreateWorkspace(model.WorkspaceShapeFor({together * load.context, together, 1})).value();
    for (int first = 0; first < load.sequences; first += together) {
      Step(*w, MakeBatch(first, std::min(first + together, load.sequences), load.context), false,
           [](Backend& backend, Workspace& w, const LayerOps& layer) { backend.Attend(w, layer.attention); });
      CHECK_OK(backend_.Finish(*w).status());
    }
  }

  std::unique_ptr<Workspace> NewWorkspace() const {
    return backend_
        .CreateWorkspace(
            model_.WorkspaceShapeFor({load_.sequences * load_.rows, load_.sequences, load_.sequences}))
        .value();
  }

  // The median of three timings, each of steps for at least `seconds` with two in flight. A workspace that
  // has run other work would replay that.
  double StepMicroseconds(Workspace& w, const LayerWork& work, bool sample, double seconds) {
    Batch batch = MakeBatch(0, load_.sequences, load_.rows);
    for (const SequenceSlice& slice : batch.sequences) {
      batch.samples.push_back(
          {.row = slice.first_row + slice.rows - 1, .temperature = 1, .top_k = 40, .noise = 0.5F});
    }
    const auto next = [&] {
      Step(w, batch, sample, work);
      CHECK_OK(backend_.Finish(w).status());
    };
    Step(w, batch, sample, work);
    next();
    double timings[3];
    for (double& timing : timings) {
      const auto start = std::chrono::steady_clock::now();
      std::chrono::duration<double> elapsed{};
      int steps = 0;
      for (; elapsed.count() < seconds; ++steps, elapsed = std::chrono::steady_clock::now() - start) next();
      timing = elapsed.count() * 1e6 / steps;
    }
    CHECK_OK(backend_.Finish(w).status());
    std::ranges::sort(timings);
    return timings[1];
  }

  // What `work` adds to a step, for each layer.
  double LayerMicroseconds(const LayerWork& work, double seconds) {
    const double empty =
        StepMicroseconds(*NewWorkspace(), [](Backend&, Workspace&, const LayerOps&) {}, false, seconds);
    return (StepMicroseconds(*NewWorkspace(), work, false, seconds) - empty) / layers_.size();
  }

 private:
  int Pages() const { return CeilDiv(load_.context, kPageTokens); }

  Batch MakeBatch(int first, int end, int rows) const {
    Batch batch;
    for (int sequence = first; sequence < end; ++sequence) {
      std::vector<int32_t> pages(Pages());
      for (int page = 0; page < Pages(); ++page) pages[page] = page * load_.sequences + sequence;
      batch.sequences.push_back({static_cast<int>(batch.tokens.size()), rows, load_.context - rows,
                                 std::vector(model_.spec().windows.size(), pages)});
      for (int row = 0; row < rows; ++row)
        batch.tokens.push_back(HashPair(sequence, row) % model_.spec().vocab);
    }
    return batch;
  }

  // The first layer's attention gives every buffer real values, whatever `work` leaves out.
  void Step(Workspace& w, const Batch& batch, bool sample, const LayerWork& work) {
    if (backend_.Begin(w, batch, true)) {
      backend_.Embed(w, model_.ops().embed);
      backend_.Project(w, layers_[0].attention);
      backend_.Attend(w, layers_[0].attention);
      for (const LayerOps& layer : layers_) work(backend_, w, layer);
      if (sample) backend_.SampleTokens(w, model_.ops().sample);
    }
    backend_.End(w);
  }

  const Model& model_;
  Backend& backend_;
  const Load load_;
  std::vector<LayerOps> layers_;
  KvCaches caches_;
};

}  // namespace turnout
