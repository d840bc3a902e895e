# The sources that the CUDA module and the emulator share. The slowest to compile come first.
set(MMA_SOURCES algorithms/mma/mma.cu algorithms/mma/halo.cu algorithms/mma/halo_wgrad.cu)
set(FMA_SOURCES
  algorithms/depthwise/strips.cu algorithms/depthwise/strips_wgrad.cu algorithms/depthwise/halo.cu
  algorithms/add_splits.cu algorithms/logical/logical.cu
  algorithms/implicit_gemm/implicit_gemm.cu algorithms/causal/causal.cu
  algorithms/launch_generated.cu algorithms/direct/direct.cu runtime/clock.cu)
set(WGMMA_SOURCES algorithms/wgmma/wgmma.cu)
set(CUDA_HOST_SOURCES
  algorithms/depthwise/halo_layout.cc algorithms/depthwise/halo_plan.cc
  algorithms/depthwise/patches_plan.cc algorithms/depthwise/strips_plan.cc
  algorithms/direct/plan.cc
  algorithms/mma/bundles.cc algorithms/mma/halo_plan.cc algorithms/pooling/plan.cc
  algorithms/program/plan.cc algorithms/wgmma/tensor_map.cc
  planning/description.cc planning/gemm_plan.cc planning/geometry.cc planning/halo.cc
  planning/halo_search.cc planning/instance.cc planning/plan.cc planning/planner.cc
  runtime/decode_tail.cc runtime/device.cc runtime/generated.cc runtime/handlers.cc runtime/run.cc)
foreach(sources MMA_SOURCES FMA_SOURCES WGMMA_SOURCES CUDA_HOST_SOURCES)
  list(TRANSFORM ${sources} PREPEND "${CMAKE_CURRENT_LIST_DIR}/")
endforeach()
