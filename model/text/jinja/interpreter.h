// Runs a parsed template, within fixed limits on steps, depth and output.
#pragma once

#include "absl/time/time.h"
#include "model/text/jinja/parser.h"
#include "model/text/jinja/value.h"
#include "model/text/marked_text.h"

namespace turnout::jinja {

// Besides `variables`, the template sees range, dict, namespace, raise_exception and strftime_now.
MarkedText Render(const Node& root, const Dict& variables, absl::Time now);

}  // namespace turnout::jinja
