// The OpenAI gateway: routes HTTP requests to an `Inference`, and its results back.
#pragma once

#include <string>
#include <vector>

#include "server/api/http_server.h"
#include "server/api/work_queue.h"
#include "server/cluster/inference.h"

namespace turnout {

// `inference` and `work` must outlive the server that is given the handler.
HttpHandler MakeGateway(Inference& inference, WorkQueue& work, std::vector<std::string> cors_origins);

}  // namespace turnout
