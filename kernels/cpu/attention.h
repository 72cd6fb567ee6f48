// The paged KV cache, and the two operations that write and read it.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/cpu/workspace.h"
#include "kernels/operations.h"

namespace turnout::cpu {

int64_t KvPageBytes(const KvShape& shape);
absl::StatusOr<std::unique_ptr<KvCache>> CreateKvCache(const KvShape& shape, int pages);

void Project(CpuWorkspace& w, const AttentionOp& op);
void Attend(CpuWorkspace& w, const AttentionOp& op);

}  // namespace turnout::cpu
