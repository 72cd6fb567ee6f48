turnout_test(text SOURCES text_test.cc DEPS turnout_text)

add_executable(text_probe probe.cc)
target_link_libraries(text_probe PRIVATE turnout_text)
turnout_pytest(text_references .)
