find_package(Protobuf CONFIG REQUIRED GLOBAL)
find_package(gRPC CONFIG REQUIRED GLOBAL)

# turnout_proto(NAME FILE [DEPS ...]) makes two libraries from a file under this folder: turnout_NAME_proto with
# its messages ("turnout/v1/inference.pb.h") and turnout_NAME_grpc with its services
# ("turnout/v1/inference.grpc.pb.h"). DEPS are the _proto libraries of the files that it imports.
function(turnout_proto name file)
  cmake_parse_arguments(ARG "" "" "DEPS" ${ARGN})
  set(out "${CMAKE_CURRENT_BINARY_DIR}")
  string(REGEX REPLACE "\\.proto$" "" stem "${out}/${file}")
  add_custom_command(OUTPUT "${stem}.pb.cc" "${stem}.pb.h" "${stem}.grpc.pb.cc" "${stem}.grpc.pb.h"
      COMMAND protobuf::protoc -I "${CMAKE_CURRENT_SOURCE_DIR}" --cpp_out "${out}" --grpc_out "${out}"
          "--plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>" "${CMAKE_CURRENT_SOURCE_DIR}/${file}"
      DEPENDS "${file}" VERBATIM)
  turnout_library(${name}_proto SOURCES "${stem}.pb.cc" DEPS protobuf::libprotobuf ${ARG_DEPS})
  target_include_directories(turnout_${name}_proto SYSTEM PUBLIC "${out}")
  turnout_library(${name}_grpc SOURCES "${stem}.grpc.pb.cc" DEPS turnout_${name}_proto gRPC::grpc++)
  target_compile_options(turnout_${name}_proto PRIVATE -w)
  target_compile_options(turnout_${name}_grpc PRIVATE -w)
  # Built only for the programs that link it.
  set_target_properties(turnout_${name}_grpc PROPERTIES EXCLUDE_FROM_ALL ON)
endfunction()

turnout_proto(health grpc/health/v1/health.proto)
turnout_proto(inference turnout/v1/inference.proto)
turnout_proto(worker turnout/worker.proto)
