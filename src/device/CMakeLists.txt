file(GLOB sources CONFIGURE_DEPENDS *.cpp cpu/*.cpp cpu/*/*.cpp)
list(FILTER sources EXCLUDE REGEX /cpu/isa/)
add_library(tidepool_device STATIC ${sources})
target_link_libraries(tidepool_device PUBLIC tidepool_format)
compile_in_batches(tidepool_device)

# A back end registers itself, so nothing refers to it, and the linker would leave it in the archive.
function(keep_backend name)
  target_link_options(tidepool_device INTERFACE LINKER:--undefined=tidepool_${name}_backend)
endfunction()
keep_backend(cpu)

# cpu/isa is compiled once per instruction set, each time into a namespace of that name. The portable copy comes
# first, so that it supplies any inline function that the copies share.
file(GLOB isa_sources CONFIGURE_DEPENDS cpu/isa/*.cpp)
function(add_isa name)
  add_library(tidepool_isa_${name} OBJECT ${isa_sources})
  target_compile_definitions(tidepool_isa_${name} PRIVATE TIDEPOOL_ISA=${name})
  target_compile_options(tidepool_isa_${name} PRIVATE -O3 ${ARGN})
  target_link_libraries(tidepool_isa_${name} PRIVATE tidepool_format)
  target_sources(tidepool_device PRIVATE $<TARGET_OBJECTS:tidepool_isa_${name}>)
endfunction()

add_isa(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_isa(avx2 -mavx2 -mfma -mf16c)
  add_isa(avx_vnni -mavx2 -mfma -mf16c -mavxvnni)
  add_isa(avx512 -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_isa(neon -march=armv8.2-a+dotprod)
endif()

if(TIDEPOOL_CUDA)
  file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS cuda/*.cu cuda/*.cpp)
  target_sources(tidepool_device PRIVATE ${cuda_sources})
  set_source_files_properties(${cuda_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  keep_backend(cuda)
  target_link_libraries(tidepool_device PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
endif()
