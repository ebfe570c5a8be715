# Enables CUDA when a recent nvcc is there, and clears TIDEPOOL_CUDA when it is not. Unless the user names a compiler,
# each run looks again, so the choice stays out of the cache.
if(TIDEPOOL_CUDA AND NOT CMAKE_CUDA_COMPILER)
  unset(CMAKE_CUDA_COMPILER CACHE)
  execute_process(COMMAND ${PROJECT_SOURCE_DIR}/scripts/find-nvcc.sh OUTPUT_VARIABLE CMAKE_CUDA_COMPILER
                  OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()
if(NOT TIDEPOOL_CUDA OR NOT CMAKE_CUDA_COMPILER)
  if(TIDEPOOL_CHECK_SPILLS)
    message(FATAL_ERROR "TIDEPOOL_CHECK_SPILLS needs nvcc; install the CUDA toolkit")
  endif()
  set(TIDEPOOL_CUDA OFF)
  return()
endif()

execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_banner)
string(REGEX REPLACE ".*release ([0-9.]+).*" "\\1" nvcc_release "${nvcc_banner}")
if(nvcc_release VERSION_LESS 12.4)
  message(WARNING "CUDA ${nvcc_release} is too old, so this build runs on the CPU only; install CUDA 12.4 or later")
  set(TIDEPOOL_CUDA OFF)
  return()
endif()

# CMake would go on with the compiler and the libraries of the toolkit that it met first.
if(NOT TIDEPOOL_LAST_NVCC STREQUAL "${CMAKE_CUDA_COMPILER} ${nvcc_release}")
  set(TIDEPOOL_LAST_NVCC "${CMAKE_CUDA_COMPILER} ${nvcc_release}" CACHE INTERNAL "")
  file(REMOVE ${CMAKE_PLATFORM_INFO_DIR}/CMakeCUDACompiler.cmake)
  get_cmake_property(learnt CACHE_VARIABLES)
  list(FILTER learnt INCLUDE REGEX "^CUDA_.*_LIBRARY$|^CUDAToolkit_(BIN_DIR|NVCC_EXECUTABLE|.*_LIBRARY)$|^CUDA_CUDART$")
  foreach(name ${learnt})
    unset(${name} CACHE)
  endforeach()
endif()

# Machine code for these cards, and PTX from which the driver compiles for the others.
if(NOT CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 86-real 89-real 90a-real 90-virtual)
  if(nvcc_release VERSION_GREATER_EQUAL 12.8)
    list(APPEND CMAKE_CUDA_ARCHITECTURES 120-real)
  endif()
endif()
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
# CMake learnt this flag in 3.25.2.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
find_package(CUDAToolkit REQUIRED)
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xcompiler=-Wall>")
# fmt 9 turns constexpr off under nvcc, yet still checks format strings at compile time, which needs it.
add_compile_definitions($<$<COMPILE_LANGUAGE:CUDA>:FMT_USE_CONSTEXPR=1>)

if(TIDEPOOL_CHECK_SPILLS)
  list(PREPEND CMAKE_CUDA_COMPILER_LAUNCHER python3 ${PROJECT_SOURCE_DIR}/scripts/check_spills.py)
endif()
