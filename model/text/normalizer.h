// Rewrites text before it is split into words.
#pragma once

#include <span>

#include "model/text/marked_text.h"
#include "model/text/tokenizer_spec.h"

namespace turnout {

MarkedText Normalize(std::span<const NormalizerStep> steps, MarkedText text);

}  // namespace turnout
