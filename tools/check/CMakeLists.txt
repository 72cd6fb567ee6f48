turnout_library(check SOURCES cases.cc check.cc sampler_check.cc test_layer.cc DEPS turnout_reference turnout_sampler)
