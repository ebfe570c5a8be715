# XGrammar has no package for C++, so its makers' source release is fetched with pip and compiled here.
set(TIDEPOOL_XGRAMMAR "" CACHE PATH "An unpacked source release of XGrammar; if empty, one is downloaded")

set(xgrammar ${TIDEPOOL_XGRAMMAR})
if(NOT xgrammar)
  set(requirement ${CMAKE_CURRENT_LIST_DIR}/xgrammar.txt)
  file(READ ${requirement} pinned)
  string(REGEX REPLACE "==([^ ]+).*" "-\\1" release ${pinned})
  set(downloads ${PROJECT_BINARY_DIR}/_deps)
  set(xgrammar ${downloads}/${release})
  if(NOT EXISTS ${xgrammar}/include)
    find_package(Python REQUIRED COMPONENTS Interpreter)
    execute_process(COMMAND ${Python_EXECUTABLE} -m pip download --quiet --no-deps --no-binary xgrammar
                            --requirement ${requirement} --dest ${downloads} RESULT_VARIABLE failed)
    if(failed)
      message(FATAL_ERROR "pip cannot download ${release}; unpack it yourself and set TIDEPOOL_XGRAMMAR")
    endif()
    file(ARCHIVE_EXTRACT INPUT ${xgrammar}.tar.gz DESTINATION ${downloads})
  endif()
endif()

file(GLOB_RECURSE xgrammar_sources ${xgrammar}/cpp/*.cc)
list(FILTER xgrammar_sources EXCLUDE REGEX "/tvm_ffi/")
add_library(xgrammar STATIC ${xgrammar_sources} ${CMAKE_CURRENT_LIST_DIR}/xgrammar_log.cc)
target_include_directories(xgrammar SYSTEM PUBLIC ${xgrammar}/include ${xgrammar}/3rdparty/dlpack/include
                           PRIVATE ${xgrammar}/3rdparty/picojson)
target_compile_definitions(xgrammar PRIVATE XGRAMMAR_ENABLE_CPPTRACE=0 XGRAMMAR_LOG_CUSTOMIZE=1)
target_compile_options(xgrammar PRIVATE -w -O1) # which compiles much sooner than -O2
set_target_properties(xgrammar PROPERTIES CXX_STANDARD 17 COMPILE_WARNING_AS_ERROR OFF)

compile_in_batches(xgrammar)
# It shares a private name with another file.
set_source_files_properties(${xgrammar}/cpp/converter_ext/minimax_m3.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
