find_package(GTest CONFIG REQUIRED)

# turnout_test(NAME SOURCES ... DEPS ... [LABELS ...]) makes the GoogleTest program NAME_test.
function(turnout_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;DEPS;LABELS" ${ARGN})
  add_executable(${name}_test ${ARG_SOURCES})
  # Optimising test bodies costs more build time than it saves.
  target_compile_options(${name}_test PRIVATE -O0)
  target_link_libraries(${name}_test PRIVATE ${ARG_DEPS} GTest::gmock GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name}_test)
  set_tests_properties(${name} PROPERTIES LABELS "${ARG_LABELS}" TIMEOUT 600)
endfunction()

# turnout_pytest(NAME PATH...) runs pytest, which finds the built programs in $TURNOUT_BIN.
function(turnout_pytest name)
  add_test(NAME ${name} COMMAND "${TURNOUT_PYTHON}" -m pytest -q -p no:cacheprovider ${ARGN}
      WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}")
  set_tests_properties(${name} PROPERTIES LABELS python TIMEOUT 900
      ENVIRONMENT "TURNOUT_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY};PYTHONPATH=${PROJECT_SOURCE_DIR}")
endfunction()

add_subdirectory(kernels)
add_subdirectory(scheduler)
add_subdirectory(model)
add_subdirectory(server)
add_subdirectory(tools)
add_subdirectory(clients)
add_subdirectory(benchmarks)
