find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NB_SUPPRESS_WARNINGS core.cpp)
target_link_libraries(_core PRIVATE tidepool_service tidepool_cli) # the last for the `tidepool` command
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(nanobind-static PROPERTIES COMPILE_WARNING_AS_ERROR OFF)
set_target_properties(_core PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON LIBRARY_OUTPUT_DIRECTORY
                                                                      ${CMAKE_CURRENT_BINARY_DIR}/tidepool)
install(TARGETS _core LIBRARY DESTINATION tidepool COMPONENT python)

# With these, build/python is the package as it would be installed.
file(GLOB modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} tidepool/*.py*)
foreach(module ${modules})
  configure_file(${module} ${module} COPYONLY)
endforeach()
