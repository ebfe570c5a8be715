# The CUDA back end, compiled by the host compiler and run on the CPU under the address sanitizer.
find_package(Boost CONFIG REQUIRED COMPONENTS context)
set(sanitizers -fsanitize=address,alignment -fno-sanitize-recover=all)

# The runtime goes without the sanitizer's checks, which would cost more than its work.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX _test.cpp)
add_library(emulator STATIC ${sources})
target_include_directories(emulator PUBLIC include ..)
target_compile_options(emulator PRIVATE -march=native)
set_source_files_properties(warp.cpp PROPERTIES COMPILE_OPTIONS -O3)
set_source_files_properties(threads.cpp PROPERTIES COMPILE_OPTIONS -fno-tree-vectorize) # joined stores stall its loads
target_link_libraries(emulator PUBLIC tidepool_base PRIVATE Boost::context)
target_link_options(emulator INTERFACE ${sanitizers})

# Makes an object library of CUDA files, which are named from `root`.
function(add_emulated_kernels target root)
  set(copies ${CMAKE_CURRENT_BINARY_DIR}/${target})
  add_library(${target} OBJECT)
  foreach(file ${ARGN})
    add_custom_command(OUTPUT ${copies}/${file} DEPENDS ${root}/${file} rewrite_shared.py VERBATIM
                       COMMAND python3 ${CMAKE_CURRENT_SOURCE_DIR}/rewrite_shared.py ${root}/${file} ${copies}/${file})
    target_sources(${target} PRIVATE ${copies}/${file})
    if(file MATCHES "[.]cu$")
      set_source_files_properties(${copies}/${file} PROPERTIES LANGUAGE CXX)
    endif()
  endforeach()
  target_include_directories(${target} PUBLIC ${copies})
  target_link_libraries(${target} PUBLIC emulator tidepool_format)
  # nvcc gives the warnings. It also lets kernels read any memory as any type.
  target_compile_options(${target} PRIVATE -O1 -g1 -w -Wno-narrowing -fno-strict-aliasing "SHELL:-include cuda_runtime.h"
                                           ${sanitizers} -fno-sanitize-address-use-after-scope)
endfunction()

set(src ${PROJECT_SOURCE_DIR}/src)
file(GLOB_RECURSE back_end RELATIVE ${src} CONFIGURE_DEPENDS ${src}/device/cuda/*.cu ${src}/device/cuda/*.cuh)
list(REMOVE_ITEM back_end device/cuda/runtime/ptx.cuh) # include/ has its twin
add_emulated_kernels(emulated_cuda ${src} ${back_end})

add_emulated_kernels(emulator_suite ${CMAKE_CURRENT_SOURCE_DIR} emulator_test.cu)
target_link_libraries(emulator_suite PRIVATE emulated_cuda)

# The layers' own tests. The linker takes these kernels before it comes to the real back end, and so never needs that.
add_executable(emulated_device_test)
target_link_libraries(emulated_device_test PRIVATE emulated_cuda emulator_suite device_suite)
add_executable(emulated_model_test)
target_link_libraries(emulated_model_test PRIVATE emulated_cuda model_suite)

function(test_on_each_card name program filter)
  foreach(card sm_75 sm_86)
    add_test(NAME ${card}.${name} COMMAND ${program} --gtest_filter=${filter})
    set_tests_properties(${card}.${name} PROPERTIES ENVIRONMENT TIDEPOOL_EMULATED_CARD=${card} LABELS emulated
                                                    FAIL_REGULAR_EXPRESSION "PASSED +. 0 tests")
  endforeach()
endfunction()

test_on_each_card(emulator emulated_device_test Emulator*)
test_on_each_card(device emulated_device_test *cuda)
# Prefill, decode, a draft, paging and the persistent kernel, in the shortest tests that have them.
foreach(test RowsOfATreeEqualPlainDecodingAndLeaveNoTrace SharingARaggedBatchChangesNothing
             TheWeightsOfTokensDoNotDependOnTheValuesOfNarrowHeads)
  test_on_each_card(${test} emulated_model_test *.${test}/cuda)
endforeach()
