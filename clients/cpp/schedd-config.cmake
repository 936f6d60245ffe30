include(CMakeFindDependencyMacro)
find_dependency(nlohmann_json 3.9)
include(${CMAKE_CURRENT_LIST_DIR}/schedd-targets.cmake)
