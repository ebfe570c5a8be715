set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS status.html)
file(READ status.html status_page)
file(CONFIGURE OUTPUT status_page.inc CONTENT "R\"page(@status_page@)page\"" @ONLY)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(tidepool_server STATIC ${sources})
target_include_directories(tidepool_server PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(tidepool_server PUBLIC tidepool_service)
compile_in_batches(tidepool_server)
