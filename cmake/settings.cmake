# The language and the flags that every target shares.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# Most files take less time to compile than their headers do, so they go in batches. Private names
# must therefore differ between the files of a target.
set(CMAKE_UNITY_BUILD ON CACHE BOOL "Compile the sources in batches")
set(CMAKE_UNITY_BUILD_BATCH_SIZE 13)

find_package(Threads REQUIRED)
add_library(settings INTERFACE)
get_filename_component(SOURCE_ROOT "${CMAKE_CURRENT_LIST_DIR}/../cpp" ABSOLUTE)
target_include_directories(settings INTERFACE "${SOURCE_ROOT}")
target_link_libraries(settings INTERFACE Threads::Threads)
# -fwrapv: int32 sums wrap, as they do in XLA.
target_compile_options(settings INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-fwrapv;$<$<BOOL:${JAXCONV_WERROR}>:-Werror>>"
  "$<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${JAXCONV_WERROR}>>:--Werror=all-warnings>")
# GCC takes the files of a batch for headers, which should have no private types.
target_compile_options(settings INTERFACE "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>")

if(JAXCONV_SANITIZE)
  target_compile_options(settings INTERFACE
    "$<$<COMPILE_LANGUAGE:CXX>:-O1;-fsanitize=address,undefined;-fno-sanitize-recover=all>")
  target_link_options(settings INTERFACE -fsanitize=address,undefined)
endif()
