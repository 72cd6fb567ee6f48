find_package(hwy CONFIG REQUIRED)
turnout_library(sampler SOURCES sampler.cc DEPS hwy::hwy)
# Wider targets than AVX3 add nothing that the sampler uses.
target_compile_definitions(turnout_sampler PRIVATE
    "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3_DL|HWY_AVX3_ZEN4|HWY_AVX3_SPR|HWY_AVX10_2)")

add_subdirectory(reference)
add_subdirectory(cpu)
add_subdirectory(cuda)
