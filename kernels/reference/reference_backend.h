// Plain f32 loops on one thread: the oracle for the other back ends.
#pragma once

#include <memory>

#include "kernels/backend.h"

namespace turnout {

std::unique_ptr<Backend> MakeReferenceBackend();

}  // namespace turnout
