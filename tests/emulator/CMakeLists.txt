# The CUDA back end, compiled for the host against this folder's cuda_runtime.h and ptx.cuh.
set(kernels ${MMA_SOURCES} ${WGMMA_SOURCES} ${FMA_SOURCES})
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -O1)

# Generated kernels are linked against these, so their symbols are public.
add_library(emulated_block OBJECT barriers.cc block.cc box_stores.cc collectives.cc copy_engine.cc
                                  fiber.cc shared_memory.cc warpgroups.cc)
set_target_properties(emulated_block PROPERTIES CXX_VISIBILITY_PRESET default)
target_link_libraries(emulated_block PRIVATE settings)

add_extension(emulator libraries.cc machine.cc module.cc probes.cc ${CUDA_HOST_SOURCES} ${kernels})
target_link_libraries(emulator PRIVATE emulated_block ${CMAKE_DL_LIBS})
target_include_directories(emulator BEFORE PRIVATE .)
target_compile_definitions(emulator PRIVATE JAXCONV_EMULATED JAXCONV_COMPILER="${CMAKE_CXX_COMPILER}"
                                            JAXCONV_IS_SANITIZED=$<BOOL:${JAXCONV_SANITIZE}>)
install(FILES emulator_backend.py DESTINATION _jaxconv)
install(DIRECTORY . DESTINATION _jaxconv/include/emulator FILES_MATCHING PATTERN "*.h" PATTERN "*.cuh")
