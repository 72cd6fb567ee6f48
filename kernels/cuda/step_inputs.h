// Lowers a Batch to the one block of words that goes to the GPU for a step.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/batch.h"
#include "kernels/operations.h"

namespace turnout::cuda {

// An array within the words.
struct Section {
  int offset = 0;
  int count = 0;
};

struct StepInputs {
  struct Kind {
    Section decode_items;
    Section prefill_items;
    Section prefill_rows;
  };

  std::vector<int32_t> words;
  Section live_rows;
  Section tokens;
  Section sample_rows;
  Section samples;
  std::vector<Kind> kinds;
};

struct DecodeBudget {
  int items = 0;     // That fill the GPU; long rows are split until there are this many.
  int partials = 0;  // That the workspace has room for.
};

// The rows that a batch is padded to so that it can replay a graph, or 0 if it is not all decode.
int GraphRows(const Batch& batch, const WorkspaceShape& shape);

// With `graph_rows`, every section's place and size depends on that number alone.
void LowerBatch(const Batch& batch, const WorkspaceShape& shape, const DecodeBudget& budget, int graph_rows,
                StepInputs& inputs);

}  // namespace turnout::cuda
