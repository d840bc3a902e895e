# The CUDA back end, compiled for the host against this folder's cuda_runtime.h and ptx.cuh.
set(kernels ${MMA_SOURCES} ${WGMMA_SOURCES} ${FMA_SOURCES})
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -O1)

add_extension(emulator barriers.cc block.cc collectives.cc copy_engine.cc fiber.cc machine.cc module.cc probes.cc
              shared_memory.cc warpgroups.cc
              ${CUDA_HOST_SOURCES} ${kernels})
target_include_directories(emulator BEFORE PRIVATE .)
target_compile_definitions(emulator PRIVATE JAXCONV_EMULATED)
install(FILES emulator_backend.py DESTINATION _jaxconv)
