add_executable(cpu_step_benchmark cpu_step_benchmark.cc)
target_link_libraries(cpu_step_benchmark PRIVATE turnout_cpu turnout_model)

add_executable(api_benchmark api_benchmark.cc)
target_link_libraries(api_benchmark PRIVATE turnout_api turnout_scripted_backend)

if(TURNOUT_CUDA)
  add_executable(cuda_kernel_benchmark cuda_kernel_benchmark.cc)
  target_link_libraries(cuda_kernel_benchmark PRIVATE turnout_cuda turnout_model)
endif()
