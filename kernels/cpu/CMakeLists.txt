set(simd_sources attention_kernels.cc matrix_kernels.cc row_kernels.cc)
turnout_library(cpu
    SOURCES attention.cc cpu_backend.cc executor.cc experts.cc memory.cc packed_matrix.cc thread_pool.cc
        workspace.cc ${simd_sources}
    DEPS turnout_sampler hwy::hwy)
# On x86 this leaves AVX-512 with VNNI and BF16 (Zen 4, Sapphire Rapids and later), AVX2 and SSE2. Tiles are arrays
# of vectors, which SVE does not allow.
target_compile_definitions(turnout_cpu PRIVATE
    "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3|HWY_AVX3_DL|HWY_AVX3_SPR|HWY_AVX10_2|HWY_ALL_SVE)")
set_source_files_properties(${simd_sources} PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math;-fno-math-errno")
