find_package(GTest REQUIRED)

# A folder of *_test.cpp files becomes the program <folder>_test, linked to the layer of that name. The emulator links
# the same objects, <folder>_suite, to other kernels.
foreach(layer base format text device kv model engine)
  file(GLOB sources CONFIGURE_DEPENDS ${layer}/*.cpp)
  add_library(${layer}_suite OBJECT ${sources})
  target_include_directories(${layer}_suite PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  # The ops' references run once for each device, so optimising them earns its time back.
  target_compile_options(${layer}_suite PRIVATE $<IF:$<STREQUAL:${layer},device>,-O1,-O0>)
  target_link_libraries(${layer}_suite PUBLIC tidepool_${layer} GTest::gmock GTest::gtest_main)
  if(NOT layer MATCHES "device|model") # whose files give the same names to their own shapes
    compile_in_batches(${layer}_suite)
  endif()
  add_executable(${layer}_test)
  target_link_libraries(${layer}_test PRIVATE ${layer}_suite)
  add_test(NAME ${layer} COMMAND ${layer}_test)
endforeach()
target_link_libraries(engine_suite PUBLIC tidepool_eval)
find_library(rapidcheck rapidcheck REQUIRED)
target_link_libraries(model_suite PUBLIC ${rapidcheck})

if(TIDEPOOL_EMULATOR)
  add_subdirectory(emulator)
endif()

# probes/<layer>_probe.cpp is a small program through which the Python tests compare a layer with outside references.
file(GLOB probes CONFIGURE_DEPENDS probes/*_probe.cpp)
foreach(source ${probes})
  get_filename_component(name ${source} NAME_WE)
  string(REPLACE _probe "" layer ${name})
  if(layer MATCHES "engine|draft")
    set(layer cli) # for its flags
  endif()
  add_executable(${name} ${source})
  target_compile_options(${name} PRIVATE -O1)
  target_link_libraries(${name} PRIVATE tidepool_${layer})
endforeach()

# Only Clang has libFuzzer. Other compilers still check that the harness is sound.
if(CMAKE_CXX_FLAGS MATCHES fuzzer-no-link)
  add_executable(fuzz_parsers fuzz/parsers.cpp)
  target_link_options(fuzz_parsers PRIVATE -fsanitize=fuzzer)
  # These never run here, and would take minutes to instrument.
  foreach(target xgrammar tidepool_isa_portable tidepool_isa_neon tidepool_isa_avx2 tidepool_isa_avx_vnni
                 tidepool_isa_avx512)
    if(TARGET ${target})
      target_compile_options(${target} PRIVATE -fno-sanitize=all -O0)
    endif()
  endforeach()
else()
  add_library(fuzz_parsers OBJECT fuzz/parsers.cpp)
  target_compile_options(fuzz_parsers PRIVATE -O0)
endif()
target_link_libraries(fuzz_parsers PRIVATE tidepool_server)

# Preloaded into a server, it makes chosen calls fail. See tools/faults.py.
add_library(inject_faults MODULE faults/inject.cpp)
target_link_libraries(inject_faults PRIVATE ${CMAKE_DL_LIBS})
