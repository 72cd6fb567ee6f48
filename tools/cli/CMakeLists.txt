turnout_library(device SOURCES device.cc DEPS turnout_cpu turnout_reference)
