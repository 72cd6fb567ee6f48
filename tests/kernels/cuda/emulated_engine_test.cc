// Whole models through the engine and the CUDA back end's host code, graphs included, under the emulator.
#include "kernels/cuda/cuda_backend.h"
#include "tests/server/engine/same_answer.h"

namespace turnout {
namespace {

// One case, since emulation is slow; a GPU runs them all.
const SameAnswerCase kCase = {[](const std::string&, int) { return MakeCudaBackend(0); }, "gpt_oss",
                              WeightFormat::kInt4, KvFormat::kInt8};

INSTANTIATE_TEST_SUITE_P(Emulated, SameAnswer, testing::Values(kCase), SameAnswerName);

}  // namespace
}  // namespace turnout
