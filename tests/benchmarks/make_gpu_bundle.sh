#!/usr/bin/env bash
# Packs the built programs, the toolchain's libraries that they load, and gpu_host.sh.
# Usage, inside the toolchain's environment: make_gpu_bundle.sh BIN_FOLDER ARCHIVE
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
staging=$(mktemp -d)
trap 'rm -rf "$staging"' EXIT
bundle=$staging/turnout-gpu
mkdir -p "$bundle"/{bin,lib}

for program in turnout gpu_test model_probe cuda_kernel_benchmark; do
  "$STRIP" -o "$bundle/bin/$program" "$1/$program"
done
# The programs also look for libraries in ../lib.
ldd "$bundle"/bin/* | awk -v prefix="$CONDA_PREFIX" 'index($3, prefix) == 1 { print $3 }' | sort -u |
  while read -r library; do "$STRIP" -o "$bundle/lib/${library##*/}" "$library"; done
(cd "$root" && cp -r --parents tests/tiny_models.py tests/model/test_families.py tests/benchmarks/shapes \
  tests/benchmarks/torch_kernels.py "$bundle")
cp "$root/tests/benchmarks/gpu_host.sh" "$bundle"
tar -C "$staging" -cf - turnout-gpu | gzip -3 >"$2.part"
mv "$2.part" "$2"
du -h "$2"
