cmake_minimum_required(VERSION 3.16)
project(schedd LANGUAGES CXX)
include(GNUInstallDirs)
find_package(nlohmann_json 3.9 REQUIRED)

add_library(schedd_client INTERFACE)
add_library(schedd::client ALIAS schedd_client)
set_target_properties(schedd_client PROPERTIES EXPORT_NAME client)
target_compile_features(schedd_client INTERFACE cxx_std_17)
target_link_libraries(schedd_client INTERFACE nlohmann_json::nlohmann_json)
target_include_directories(schedd_client INTERFACE
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)

set(package_dir ${CMAKE_INSTALL_DATADIR}/cmake/schedd)
install(DIRECTORY include/ DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS schedd_client EXPORT schedd-targets)
install(EXPORT schedd-targets NAMESPACE schedd:: DESTINATION ${package_dir})
install(FILES schedd-config.cmake DESTINATION ${package_dir})
