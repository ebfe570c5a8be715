cmake_minimum_required(VERSION 3.22)
project(tidepool VERSION 0.1.0 LANGUAGES CXX)

option(TIDEPOOL_CHECK_SPILLS "Fail if a CUDA kernel spills more registers than is known; needs nvcc" OFF)
option(TIDEPOOL_CUDA "Build the CUDA back end when nvcc is found" ON)
option(TIDEPOOL_EMULATOR "With the tests, build the emulator that runs the CUDA kernels on the CPU" ON)
option(TIDEPOOL_PYTHON "Build the Python package; needs nanobind" OFF)
option(TIDEPOOL_TESTS "Build the tests and benchmarks" OFF)
option(TIDEPOOL_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_FLAGS_RELEASE -O2)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_COMPILE_WARNING_AS_ERROR ${TIDEPOOL_WERROR})

# Fused multiply-adds are written out, never inferred: an inferred one could differ between a loop and its remainder,
# and results on the CPU must not depend on how rows are batched.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;-Wno-missing-field-initializers;-ffp-contract=off;-fno-semantic-interposition>")

# A file here is short and its headers are long, so a target's files are compiled in batches that read the headers once.
# Names that are private to a file must therefore differ within a target.
function(compile_in_batches target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 10)
endfunction()

include(cmake/cuda.cmake)
add_subdirectory(src)
include(cmake/install.cmake)
if(TIDEPOOL_PYTHON)
  add_subdirectory(python)
endif()
if(TIDEPOOL_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
