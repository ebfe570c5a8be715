# What `cmake --install` puts in place, and the Debian package that `cpack` makes of the same.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME main)
install(TARGETS tidepool)
install(TARGETS tidepool_api EXPORT tidepool INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/ TYPE INCLUDE)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/tidepool)
install(EXPORT tidepool NAMESPACE tidepool:: FILE tidepool-config.cmake DESTINATION ${package_folder})
write_basic_package_version_file(tidepool-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/tidepool-config-version.cmake DESTINATION ${package_folder})

install(FILES README.md TYPE DOC)
install(FILES LICENSE TYPE DOC RENAME copyright)
install(DIRECTORY docs TYPE DOC)
install(FILES packaging/completion.bash DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions RENAME tidepool)
install(FILES packaging/tidepool.service DESTINATION lib/systemd/system)

set(CPACK_GENERATOR DEB)
set(CPACK_INSTALL_CMAKE_PROJECTS "${PROJECT_BINARY_DIR};tidepool;main;/")
set(CPACK_PACKAGE_CONTACT "The Tidepool developers")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "language model server for long contexts on one GPU")
set(CPACK_PACKAGE_DESCRIPTION "Tidepool keeps a small pool of keys and values on the GPU and recalls the rest from host memory.")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_DEPENDS ca-certificates)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON) # and so ldconfig runs
include(CPack)
