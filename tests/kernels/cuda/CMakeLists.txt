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
  # A GPU faults on a misaligned access, where the host would not.
  target_compile_options(${name} PRIVATE -O1 -fno-strict-aliasing -fsanitize=alignment -fsanitize-trap=alignment)
  target_link_libraries(${name} PUBLIC turnout_base turnout_emulator)
endfunction()

emulated_kernels(turnout_emulated_kernels ${TURNOUT_CUDA_KERNELS})
add_library(turnout_emulated_checks OBJECT emulated_test.cc)
target_compile_options(turnout_emulated_checks PRIVATE -O0)
target_link_libraries(turnout_emulated_checks PUBLIC turnout_check GTest::gtest)
set(emulated_backend turnout_emulated_kernels turnout_cuda_host turnout_emulator)
set(emulated turnout_emulated_checks ${emulated_backend})
turnout_test(cuda_emulated SOURCES emulated_engine_test.cc DEPS ${emulated} turnout_same_answer LABELS cuda-emulated)

# The comparison with Transformers, through a probe whose CUDA device is the emulator.
add_executable(emulated_model_probe ../../model/probe.cc "${PROJECT_SOURCE_DIR}/tools/cli/device.cc")
set_target_properties(emulated_model_probe PROPERTIES OUTPUT_NAME emulated/model_probe)
file(MAKE_DIRECTORY "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/emulated")
target_compile_definitions(emulated_model_probe PRIVATE TURNOUT_CUDA)
target_link_libraries(emulated_model_probe PRIVATE turnout_check turnout_cpu turnout_model ${emulated_backend})
turnout_pytest(cuda_emulated_families ../../model/test_families.py -k "match or coarser")
set_property(TEST cuda_emulated_families PROPERTY LABELS cuda-emulated)
set_property(TEST cuda_emulated_families APPEND PROPERTY ENVIRONMENT
    "TURNOUT_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/emulated" TURNOUT_TEST_DEVICE=cuda)

# expect_caught(NAME KERNEL RIGHT WRONG FILTER) plants a fault in a copy of a kernel's source. The emulated tests
# that FILTER names must then fail.
function(expect_caught name kernel right wrong filter)
  set(original "${PROJECT_SOURCE_DIR}/kernels/cuda/${kernel}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${original}")
  file(READ "${original}" source)
  string(REPLACE "${right}" "${wrong}" mutated "${source}")
  if(mutated STREQUAL source)
    message(FATAL_ERROR "${kernel} no longer has the text that the ${name} test changes")
  endif()
  file(CONFIGURE OUTPUT ${name}.cc CONTENT "${mutated}" @ONLY)
  emulated_kernels(turnout_${name} "${CMAKE_CURRENT_BINARY_DIR}/${name}.cc")
  # The linker takes the first library's kernel.
  add_executable(${name}_test)
  target_link_libraries(${name}_test PRIVATE turnout_${name} ${emulated} GTest::gtest_main)
  add_test(NAME cuda_catches_${name} COMMAND ${name}_test --gtest_filter=${filter})
  set_tests_properties(cuda_catches_${name} PROPERTIES LABELS cuda-emulated
      PASS_REGULAR_EXPRESSION "Expected: \\(result.error\\) <= \\(result.limit\\)")
endfunction()

expect_caught(removed_barrier route.cu "MultiplyRouter(p, first_row, shared);\n  __syncthreads();"
    "MultiplyRouter(p, first_row, shared);" "*Forward_int8_ragged")
expect_caught(wrong_fragment gemm_mma.cu "a + 4, b.z, b.w" "a + 4, b.w, b.z" "*Backward_int8_ragged")

turnout_test(gpu SOURCES gpu_test.cc DEPS turnout_check turnout_cuda turnout_same_answer LABELS gpu)
