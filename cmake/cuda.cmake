# Enables CUDA with the first nvcc among: $CUDACXX, the nvidia-cuda-nvcc package, and PATH.

if(DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER "$ENV{CUDACXX}" CACHE FILEPATH "")
endif()
find_program(CMAKE_CUDA_COMPILER nvcc HINTS "${PYPI_NVCC_DIR}" PATHS /usr/local/cuda/bin)
if(NOT CMAKE_CUDA_COMPILER)
  message(FATAL_ERROR "No nvcc found. Put it on PATH, or set JAXCONV_CUDA=OFF to build without CUDA.")
endif()

# The packaged nvcc looks for its runtime in lib64, and the package has it in lib.
if(CMAKE_CUDA_COMPILER STREQUAL "${PYPI_NVCC_DIR}/nvcc")
  string(APPEND CMAKE_CUDA_FLAGS " -L\"${PYPI_NVCC_DIR}/../lib\"")
endif()

# Unless told otherwise, it builds for this machine's cards, with PTX for newer ones. With no card it
# builds for all, and those from 10.0 up compile the PTX of 9.0.
if(DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}") # CMake itself reads it only the first time
elseif(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  include(cmake/cards.cmake)
  architectures_of_cards(CMAKE_CUDA_ARCHITECTURES "${CMAKE_CUDA_COMPILER}")
endif()
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
# Linked statically, the module loads on a machine with no driver.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)

# Debian 12's CMake does not know that nvcc has C++20.
if(CMAKE_VERSION VERSION_LESS 3.25.2)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()

function(add_kernels module name)
  add_library(${name} OBJECT ${ARGN})
  set_target_properties(${name} PROPERTIES UNITY_BUILD_BATCH_SIZE 5)
  target_include_directories(${name} PRIVATE cpp/cuda/kernels)
  target_link_libraries(${name} PRIVATE settings)
  target_sources(${module} PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

function(add_all_kernels module)
  add_kernels(${module} mma ${MMA_SOURCES})

  # wgmma exists on compute capability 9.0 alone, and needs that card's own target.
  add_kernels(${module} wgmma ${WGMMA_SOURCES})
  set_target_properties(wgmma PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(wgmma PRIVATE -gencode=arch=compute_90a,code=sm_90a)

  # Making PTX takes three quarters of the time. Only mma's differs between 8.0 and 9.0.
  add_kernels(${module} fma ${FMA_SOURCES})
  set(others ${CMAKE_CUDA_ARCHITECTURES})
  if("80-real" IN_LIST others AND "90" IN_LIST others)
    list(REMOVE_ITEM others 90)
    set_target_properties(fma PROPERTIES CUDA_ARCHITECTURES "${others}")
    target_compile_options(fma PRIVATE -gencode=arch=compute_80,code=sm_90
                                       -gencode=arch=compute_80,code=compute_80)
  endif()
endfunction()
