cmake_minimum_required(VERSION 3.25)
project(jaxconv LANGUAGES CXX)

string(COMPARE EQUAL "${CMAKE_SYSTEM_NAME}" Linux ON_LINUX)
option(JAXCONV_CUDA "Build the CUDA kernels" ${ON_LINUX})
option(JAXCONV_EMULATOR "Build the CUDA emulator, which is test equipment" OFF)
option(JAXCONV_SANITIZE "Build the host code with AddressSanitizer and UBSan" OFF)
option(JAXCONV_WERROR "Treat warnings as errors" OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
include(cmake/settings.cmake)
include(cmake/python_packages.cmake)

target_include_directories(settings SYSTEM INTERFACE "${JAXLIB_INCLUDE_DIR}")
target_compile_definitions(settings INTERFACE JAXCONV_JAXLIB_VERSION="${JAXLIB_VERSION}")

add_library(common OBJECT cpp/core/request.cc cpp/ffi/decode.cc cpp/ffi/decode_causal.cc
                          cpp/ffi/decode_logical.cc cpp/ffi/decode_pooling.cc cpp/ffi/sites.cc)
target_link_libraries(common PUBLIC settings)

# Extensions go in a package of their own, so the source folder jaxconv/ cannot shadow them.
function(add_extension name)
  nanobind_add_module(${name} STABLE_ABI NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS
                      NB_DOMAIN jaxconv ${ARGN})
  target_link_libraries(${name} PRIVATE common settings)
  install(TARGETS ${name} LIBRARY DESTINATION _jaxconv)
endfunction()

add_subdirectory(cpp/cpu)
add_extension(cpu cpp/cpu/runtime/handlers.cc cpp/cpu/runtime/large_blocks.cc
                  cpp/cpu/runtime/module.cc
                  cpp/ffi/legacy/normalization.cc cpp/ffi/decode_concatenation.cc
                  cpp/ffi/decode_program.cc cpp/cpu/runtime/pass_site.cc)
target_link_libraries(cpu PRIVATE cpu_kernels ${CMAKE_DL_LIBS})

include(cpp/cuda/sources.cmake)
if(JAXCONV_CUDA OR JAXCONV_EMULATOR)
  # Generated kernels are compiled against these on the user's machine.
  install(DIRECTORY cpp/core cpp/cuda DESTINATION _jaxconv/include
          PATTERN "*.cc" EXCLUDE PATTERN "*.cu" EXCLUDE PATTERN "*.cmake" EXCLUDE
          PATTERN runtime EXCLUDE)
endif()
if(JAXCONV_CUDA)
  include(cmake/cuda.cmake)
  add_extension(cuda cpp/cuda/runtime/module.cc ${CUDA_HOST_SOURCES})
  target_include_directories(cuda PRIVATE cpp/cuda/kernels)
  add_all_kernels(cuda)
  target_include_directories(cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  # The static runtime's symbols stay private, so they cannot meet those of JAX's own runtime.
  target_link_options(cuda PRIVATE LINKER:--exclude-libs,ALL)
endif()

if(JAXCONV_EMULATOR)
  add_subdirectory(tests/emulator)
endif()
