add_subdirectory(engine)
add_subdirectory(cluster)
add_subdirectory(api)
