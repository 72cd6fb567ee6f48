turnout_library(model SOURCES forward.cc)

add_subdirectory(text)
