add_subdirectory(check)
add_subdirectory(bench)
add_subdirectory(cli)
