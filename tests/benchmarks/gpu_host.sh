#!/usr/bin/env bash
# Runs the GPU checks and benchmarks from an unpacked `./run gpu-bundle` archive, with no network.
# Usage: ./gpu_host.sh [STAGE...], of: check tests sanitize families kernels torch serve. All of them by default.
set -uo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")"
export TURNOUT_BIN=$PWD/bin
shapes=tests/benchmarks/shapes
device=${TURNOUT_TEST_DEVICE:-cuda}

stage_check() { bin/turnout check --device "$device" | grep -v '^ok'; }

stage_tests() { bin/gpu_test --gtest_brief=1; }

stage_sanitize() {
  local tool
  for tool in memcheck racecheck synccheck; do
    compute-sanitizer --tool "$tool" --error-exitcode 1 --print-limit 5 \
      bin/gpu_test --gtest_brief=1 --gtest_filter='*OnGpu*' || return
  done
}

stage_families() {
  TURNOUT_TEST_DEVICE=$device python3 -m pytest -q -p no:cacheprovider tests/model/test_families.py \
    -k 'match or coarser'
}

stage_kernels() { bin/cuda_kernel_benchmark "$shapes"; }

stage_torch() { python3 tests/benchmarks/torch_kernels.py; }

# serve_and_bench 'SHAPE [FLAGS]' 'STREAMS REQUESTS PROMPT OUTPUT'...
serve_and_bench() {
  local port=18000 result=0 load streams requests prompt output started=$EPOCHREALTIME
  # shellcheck disable=SC2086 # The first argument is several words.
  bin/turnout serve $shapes/$1 --synthetic-weights --device "$device" --port $port --grpc-port 0 &
  local server=$!
  until python3 -S -c "import urllib.request as r; r.urlopen('http://127.0.0.1:$port/health')" 2>/dev/null; do
    kill -0 $server || return
    sleep 0.1
  done
  awk "BEGIN { printf \"ready after %.1f s\n\", $EPOCHREALTIME - $started }"
  for load in "${@:2}"; do
    read -r streams requests prompt output <<<"$load"
    bin/turnout bench --url http://127.0.0.1:$port --streams "$streams" --requests "$requests" \
      --prompt-tokens "$prompt" --output-tokens "$output" || result=1
  done
  kill $server
  wait $server && return $result
}

stage_serve() {
  serve_and_bench gpt-oss-20b '1 4 128 256' '64 64 1000 200' '1024 1024 1000 1000' &&
    serve_and_bench 'qwen3-30b --weights int4' '1 4 128 256' '64 64 1000 200'
}

(($#)) || set -- check tests sanitize families kernels torch serve
failed=()
for stage; do
  echo "== $stage, at $SECONDS s"
  "stage_$stage" || failed+=("$stage")
done
echo "== done at $SECONDS s; failed: ${failed[*]:-none}"
((${#failed[@]} == 0))
