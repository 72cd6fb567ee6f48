if(NOT TURNOUT_CUDA)
  return()
endif()

# The last architecture before Hopper also leaves PTX, which later GPUs compile when they start.
list(TRANSFORM TURNOUT_CUDA_ARCHS REPLACE "90a" "90a-real" OUTPUT_VARIABLE CMAKE_CUDA_ARCHITECTURES)
set(CMAKE_CUDA_STANDARD 20)
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)
find_path(TURNOUT_CUTE_INCLUDE cute/arch/mma_sm90_gmma.hpp REQUIRED)

# The emulator's tests compile the same kernels, and link the same host code.
set(kernels attention_decode.cu attention_prefill.cu gemm_mma.cu gemm_wgmma.cu pack.cu residual.cu route.cu sample.cu)
list(TRANSFORM kernels PREPEND "${CMAKE_CURRENT_SOURCE_DIR}/")
set(TURNOUT_CUDA_KERNELS "${kernels}" CACHE INTERNAL "")
add_library(turnout_cuda_host OBJECT
    cuda_backend.cc device_workspace.cc gemm_planner.cc step_inputs.cc weight_loader.cc wgmma_check.cc)
target_link_libraries(turnout_cuda_host PUBLIC turnout_base)

turnout_library(cuda SOURCES ${kernels} runtime.cc DEPS turnout_cuda_host CUDA::cudart_static)
target_include_directories(turnout_cuda SYSTEM PRIVATE "${TURNOUT_CUTE_INCLUDE}")
# With contraction on, two kernels could round the same expression differently.
target_compile_options(turnout_cuda PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:-fmad=false;--expt-relaxed-constexpr;-Xptxas=--warn-on-spills>")
if(TURNOUT_CUDA_ARCHS STREQUAL "90a")  # What CI builds, and what the kernels are tuned for.
  target_compile_options(turnout_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warning-as-error>")
endif()
target_compile_definitions(turnout_cuda INTERFACE TURNOUT_CUDA)
