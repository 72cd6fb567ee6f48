if(NOT TURNOUT_CUDA)
  return()
endif()
find_package(CUDAToolkit REQUIRED)

add_library(turnout_emulator OBJECT emulator/block.cc emulator/runtime.cc emulator/tensor_core.cc)
target_include_directories(turnout_emulator SYSTEM PRIVATE "${TURNOUT_CUTE_INCLUDE}" ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(turnout_emulator PUBLIC turnout_base)

# emulated_kernels(NAME SOURCES...) compiles kernels as C++, against the twins of the thin headers.
function(emulated_kernels name)
  add_library(${name} STATIC ${ARGN})
  set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CXX)
  target_include_directories(${name} BEFORE PRIVATE emulator/twins)
  target_compile_options(${name} PRIVATE -O1 -fno-strict-aliasing)
  target_link_libraries(${name} PUBLIC turnout_base)
endfunction()

emulated_kernels(turnout_emulated_kernels ${TURNOUT_CUDA_KERNELS})
set(emulated turnout_emulated_kernels turnout_cuda_host turnout_emulator turnout_check)
turnout_test(cuda_emulated SOURCES emulated_test.cc DEPS ${emulated} LABELS cuda-emulated)
