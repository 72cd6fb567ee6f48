// The three operations of a Mixture-of-Experts layer.
#pragma once

#include "kernels/cpu/workspace.h"
#include "kernels/operations.h"

namespace turnout::cpu {

void Route(CpuWorkspace& w, const RouteOp& op);
// A pick of an expert that `op` does not hold sets the workspace's `expert_status`.
void RunExperts(CpuWorkspace& w, const ExpertsOp& op);
void Combine(CpuWorkspace& w, const CombineOp& op);

}  // namespace turnout::cpu
