# Each *_bench.cpp times some ops at real shapes, on any device, or some parsers.
file(GLOB benchmarks CONFIGURE_DEPENDS *_bench.cpp)
foreach(source ${benchmarks})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name} PRIVATE tidepool_kv tidepool_text)
endforeach()
