turnout_library(device SOURCES device.cc DEPS turnout_reference)
