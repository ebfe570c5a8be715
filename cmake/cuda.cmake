# Enables CUDA when a recent nvcc is there, and clears TIDEPOOL_CUDA when it is not.
if(TIDEPOOL_CUDA)
  set(ENV{PATH} "$ENV{PATH}:/usr/local/cuda/bin") # where the toolkit puts it
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(NOT TIDEPOOL_CUDA OR NOT CMAKE_CUDA_COMPILER)
  if(TIDEPOOL_CHECK_SPILLS)
    message(FATAL_ERROR "TIDEPOOL_CHECK_SPILLS needs nvcc; install the CUDA toolkit")
  endif()
  set(TIDEPOOL_CUDA OFF)
  return()
endif()

execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_banner)
if(nvcc_banner MATCHES "release ([0-9.]+)" AND CMAKE_MATCH_1 VERSION_LESS 12.4)
  message(WARNING "CUDA ${CMAKE_MATCH_1} is too old, so this build runs on the CPU only; install CUDA 12.4 or later")
  set(TIDEPOOL_CUDA OFF)
  return()
endif()

# Machine code for these cards, and PTX from which the driver compiles for newer ones.
set(CMAKE_CUDA_ARCHITECTURES "75-real;80;90a-real;90-virtual" CACHE STRING "GPU architectures to compile for")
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
