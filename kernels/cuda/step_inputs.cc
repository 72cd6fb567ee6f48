#include "kernels/cuda/step_inputs.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <span>

#include "kernels/cuda/attention.h"
#include "kernels/cuda/sample.h"

namespace turnout::cuda {
namespace {

// Folding partial results costs about as much as walking this many segments.
constexpr int kLongestUnsplit = 2;

class Writer {
 public:
  explicit Writer(std::vector<int32_t>& words) : words_(words) { words_.clear(); }

  // Of zeros, on a 16-byte boundary.
  template <typename T>
  Section Reserve(int count) {
    const Section section = {static_cast<int>(words_.size()), count};
    words_.resize(words_.size() + RoundUp(count * sizeof(T) / sizeof(int32_t), 4));
    return section;
  }

  template <typename T>
  void Write(Section section, std::span<const T> values) {
    if (!values.empty()) std::memcpy(words_.data() + section.offset, values.data(), values.size_bytes());
  }

  template <typename T>
  Section Append(const std::vector<T>& values) {
    const Section section = Reserve<T>(values.size());
    Write<T>(section, values);
    return section;
  }

  // Whole segments, from the first that the slice sees. Returns where page 0 would be.
  int AppendPages(const SequenceSlice& slice, int kind, int window) {
    const int first = WindowStart(slice.first_position, window) / kPageTokens;
    const int end = (slice.first_position + slice.rows - 1) / kPageTokens + 1;
    const int table = static_cast<int>(words_.size()) - first / kSegmentPages * kSegmentPages;
    words_.resize(table + RoundUp(end, kSegmentPages), kNoPage);
    std::copy(slice.pages[kind].begin() + first, slice.pages[kind].begin() + end,
              words_.begin() + (table + first));
    return table;
  }

 private:
  std::vector<int32_t>& words_;
};

int Segments(int position, int window) {
  return position / kSegmentTokens - WindowStart(position, window) / kSegmentTokens + 1;
}

int MaxDecodeItems(int rows, int window, const WorkspaceShape& shape, const DecodeBudget& budget) {
  const int segments = CeilDiv(window > 0 ? window - 1 : shape.max_positions, kSegmentTokens) + 1;
  return segments <= kLongestUnsplit ? rows : std::min(rows * segments, rows + budget.items);
}

std::vector<DecodeItem> PlanDecode(const Batch& batch, int kind, int window, const DecodeBudget& budget,
                                   Writer& writer) {
  int total = 0;
  for (const SequenceSlice& slice : batch.sequences) {
    if (slice.rows == 1) total += Segments(slice.first_position, window);
  }
  const int share = CeilDiv(total, budget.items);
  std::vector<DecodeItem> items;
  int partials = 0;
  for (const SequenceSlice& slice : batch.sequences) {
    if (slice.rows != 1) continue;
    const int first = WindowStart(slice.first_position, window) / kSegmentTokens;
    const int segments = Segments(slice.first_position, window);
    const bool splits = segments > kLongestUnsplit && partials + segments <= budget.partials;
    const int pieces = splits ? std::max(1, segments / share) : 1;
    const int table = writer.AppendPages(slice, kind, window);
    for (int piece = 0; piece < pieces; ++piece) {
      items.push_back({.row = slice.first_row,
                       .position = slice.first_position,
                       .table = table,
                       .first_segment = first + piece * segments / pieces,
                       .end_segment = first + (piece + 1) * segments / pieces,
                       .row_items = pieces,
                       .first_partial = partials});
    }
    if (pieces > 1) partials += segments;
  }
  return items;
}

void PlanPrefill(const Batch& batch, int kind, int window, int group, Writer& writer,
                 StepInputs::Kind& sections) {
  std::vector<PrefillItem> items;
  std::vector<PrefillRow> rows;
  for (const SequenceSlice& slice : batch.sequences) {
    if (slice.rows == 1) continue;
    const int table = writer.AppendPages(slice, kind, window);
    for (int query = 0; query < slice.rows * group; query += kPrefillQueries) {
      items.push_back({slice.first_row, slice.rows, slice.first_position, table, query});
    }
    for (int i = 0; i < slice.rows; ++i) {
      const int position = slice.first_position + i;
      rows.push_back({slice.first_row + i, position, slice.pages[kind][position / kPageTokens]});
    }
  }
  // The longest first, so that the GPU does not end on one of them.
  std::ranges::sort(items, std::ranges::greater(),
                    [&](const PrefillItem& item) { return item.first_position + item.first_query / group; });
  sections.prefill_items = writer.Append(items);
  sections.prefill_rows = writer.Append(rows);
}

void LowerSamples(const Batch& batch, const WorkspaceShape& shape, Writer& writer, StepInputs& inputs) {
  std::vector<int32_t> rows;
  std::vector<DeviceSample> samples(inputs.samples.count);
  for (const Sample& s : batch.samples) {
    const Section allowed = writer.Reserve<uint32_t>(s.allowed.empty() ? 0 : CeilDiv(shape.vocab, 32));
    writer.Write<uint32_t>(allowed,
                           std::span(s.allowed).first(std::min<size_t>(s.allowed.size(), allowed.count)));
    samples[rows.size()] = {.temperature = s.temperature,
                            .top_k = s.top_k,
                            .top_p = s.top_p,
                            .min_p = s.min_p,
                            .noise = s.noise,
                            .forced_token = s.forced_token,
                            .top_logprobs = s.top_logprobs,
                            .adjustments = writer.Append(s.adjustments).offset,
                            .adjustment_count = static_cast<int>(s.adjustments.size()),
                            .allowed = s.allowed.empty() ? -1 : allowed.offset};
    rows.push_back(s.row);
  }
  writer.Write<int32_t>(inputs.sample_rows, rows);
  writer.Write<DeviceSample>(inputs.samples, samples);
}

}  // namespace

int GraphRows(const Batch& batch, const WorkspaceShape& shape) {
  const int rows = batch.tokens.size();
  const int most = std::min(shape.max_rows, shape.max_samples);
  if (batch.sequences.size() != rows || batch.samples.empty() || batch.samples.size() > rows || rows > most)
    return 0;
  return std::min(most,
                  rows <= 32 ? static_cast<int>(std::bit_ceil(batch.tokens.size())) : RoundUp(rows, 32));
}

void LowerBatch(const Batch& batch, const WorkspaceShape& shape, const DecodeBudget& budget, int graph_rows,
                StepInputs& inputs) {
  Writer writer(inputs.words);
  const int live_rows = batch.tokens.size();
  const int samples = graph_rows > 0 ? graph_rows : batch.samples.size();
  inputs.live_rows = writer.Append(std::vector{live_rows});
  inputs.tokens = writer.Reserve<int32_t>(std::max(graph_rows, live_rows));
  writer.Write<int32_t>(inputs.tokens, batch.tokens);
  inputs.sample_rows = writer.Reserve<int32_t>(samples);
  inputs.samples = writer.Reserve<DeviceSample>(samples);
  inputs.kinds.resize(shape.windows.size());
  for (size_t kind = 0; kind < shape.windows.size(); ++kind) {
    inputs.kinds[kind].decode_items =
        writer.Reserve<DecodeItem>(MaxDecodeItems(graph_rows, shape.windows[kind], shape, budget));
  }

  // Kernels find what follows through the above, or do not run in a graph.
  for (size_t kind = 0; kind < shape.windows.size(); ++kind) {
    const std::vector<DecodeItem> items = PlanDecode(batch, kind, shape.windows[kind], budget, writer);
    if (graph_rows == 0) inputs.kinds[kind].decode_items = writer.Reserve<DecodeItem>(items.size());
    writer.Write<DecodeItem>(inputs.kinds[kind].decode_items, items);
    PlanPrefill(batch, kind, shape.windows[kind], shape.heads.heads / shape.heads.kv_heads, writer,
                inputs.kinds[kind]);
  }
  LowerSamples(batch, shape, writer, inputs);
}

}  // namespace turnout::cuda
