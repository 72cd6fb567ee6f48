turnout_library(reference SOURCES reference_backend.cc DEPS turnout_sampler)
