cmake_minimum_required(VERSION 3.28)
project(turnout VERSION 0.1.0 LANGUAGES C CXX)

option(TURNOUT_CUDA "Build the CUDA back end" OFF)
option(TURNOUT_SANITIZE "Build with the address and undefined-behaviour sanitizers" OFF)
option(TURNOUT_TESTS "Build the tests and benchmarks" ON)
set(TURNOUT_CUDA_ARCHS "80;90a" CACHE STRING "GPU architectures to compile for")
set(TURNOUT_PYTHON "${PROJECT_SOURCE_DIR}/.pixi/envs/py/bin/python" CACHE FILEPATH
    "A Python with the packages of pixi.toml's py environment")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
# Lets the programs be packed with their libraries.
set(CMAKE_BUILD_RPATH "$ORIGIN/../lib")
include_directories("${PROJECT_SOURCE_DIR}")
# With contraction on, the compiler could round a loop's body and its tail differently.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Werror;-Wno-sign-compare;-Wno-missing-field-initializers;-ffp-contract=off>")

if(TURNOUT_SANITIZE)
  add_compile_options(-O1 -g1 -w -fsanitize=address,undefined -fno-sanitize-recover=all)
  # With these three, GCC cannot compare a function's address at compile time, which Abseil does.
  add_compile_options(-fno-sanitize=null,nonnull-attribute,returns-nonnull-attribute)
  # Abseil's containers change their layout under a sanitizer, and its libraries were built without one.
  add_compile_options(-U__SANITIZE_ADDRESS__ -U__has_feature)
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(Threads REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(spdlog CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)

add_library(turnout_base INTERFACE)
target_link_libraries(turnout_base INTERFACE absl::check absl::status absl::statusor absl::status_macros absl::strings
    absl::str_format absl::flat_hash_map absl::flat_hash_set absl::synchronization absl::time Threads::Threads)

target_compile_definitions(turnout_base INTERFACE ABSL_DEFINE_UNQUALIFIED_STATUS_MACROS)

# turnout_library(NAME SOURCES ... DEPS ...) makes the static library turnout_NAME.
function(turnout_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;DEPS" ${ARGN})
  add_library(turnout_${name} STATIC ${ARG_SOURCES})
  target_link_libraries(turnout_${name} PUBLIC turnout_base ${ARG_DEPS})
endfunction()

add_subdirectory(kernels)
add_subdirectory(scheduler)
add_subdirectory(model)
add_subdirectory(proto)
add_subdirectory(server)
add_subdirectory(tools)

if(TURNOUT_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
