find_package(CLI11 REQUIRED)
find_package(CURL REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
pkg_check_modules(EDIT REQUIRED IMPORTED_TARGET libedit)
pkg_check_modules(ICU REQUIRED IMPORTED_TARGET icu-i18n icu-uc)
pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET libutf8proc)
pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)

# One static library per folder. A layer links only to those above it in this file.
function(add_layer name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${name}/*.cpp)
  add_library(tidepool_${name} STATIC ${sources})
  target_include_directories(tidepool_${name} PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(tidepool_${name} PUBLIC ${ARGN})
  compile_in_batches(tidepool_${name})
endfunction()

add_layer(base fmt::fmt OpenSSL::Crypto Threads::Threads)
add_layer(format tidepool_base nlohmann_json::nlohmann_json CURL::libcurl OpenSSL::Crypto)
include(${PROJECT_SOURCE_DIR}/cmake/xgrammar.cmake)
add_layer(text tidepool_format PkgConfig::PCRE2 PkgConfig::ICU PkgConfig::UTF8PROC xgrammar)
add_subdirectory(device)
add_layer(kv tidepool_device PkgConfig::XXHASH)
add_layer(model tidepool_kv)
add_layer(plan tidepool_model tidepool_text)
add_layer(engine tidepool_plan)
add_layer(service tidepool_engine)
add_layer(eval tidepool_service)
add_subdirectory(server)
add_layer(cli tidepool_server tidepool_eval CLI11::CLI11 PkgConfig::EDIT)
# Most of this layer's compile time would go to optimising CLI11 and JSON, which run once.
target_compile_options(tidepool_cli PRIVATE -O0)
target_compile_definitions(tidepool_cli PUBLIC TIDEPOOL_VERSION="${PROJECT_VERSION}")

# Of a template's many copies the linker keeps the first, so the optimised layers must come before that one.
function(link_all_layers target)
  target_link_libraries(${target} PRIVATE -Wl,--whole-archive tidepool_text tidepool_engine tidepool_service
                                          -Wl,--no-whole-archive tidepool_cli)
endfunction()

add_executable(tidepool main.cpp)
link_all_layers(tidepool)

# The public C++ API. Nothing else is exported, so a program needs none of the libraries' headers.
add_library(tidepool_api SHARED api/tidepool.cpp)
target_include_directories(tidepool_api PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(tidepool_api INTERFACE cxx_std_17)
target_compile_options(tidepool_api PRIVATE -O1)
link_all_layers(tidepool_api)
target_link_options(tidepool_api PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(tidepool_api PROPERTIES OUTPUT_NAME tidepool EXPORT_NAME tidepool VERSION ${PROJECT_VERSION}
                                              SOVERSION 1 CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
