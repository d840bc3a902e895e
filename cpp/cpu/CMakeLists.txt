# The planners and kernels. They need neither XLA nor Python, so they cross-compile on their own.
add_library(cpu_kernels STATIC
  algorithms/causal/causal.cc algorithms/concatenation/concatenate.cc
  algorithms/depthwise/rows/correlate.cc algorithms/depthwise/rows/filter_gradient.cc
  algorithms/depthwise/rows/plan.cc
  algorithms/depthwise/sliding/correlate.cc algorithms/depthwise/sliding/filter_gradient.cc
  algorithms/depthwise/sliding/plan.cc
  algorithms/direct/direct.cc
  algorithms/im2col/correlate.cc algorithms/im2col/plan.cc
  algorithms/implicit_gemm/balance.cc
  algorithms/implicit_gemm/correlate.cc algorithms/implicit_gemm/filter_gradient.cc
  algorithms/implicit_gemm/plan.cc algorithms/implicit_gemm/tiling.cc
  algorithms/implicit_gemm/streamed/passes.cc algorithms/implicit_gemm/streamed/plan.cc
  algorithms/logical/logical.cc
  algorithms/pooling/max_pool.cc
  algorithms/program/absorb.cc algorithms/program/alone.cc algorithms/program/interpreter.cc
  algorithms/program/ledger.cc algorithms/program/loops.cc algorithms/program/runner.cc
  algorithms/winograd/correlate.cc algorithms/winograd/exactness.cc
  algorithms/winograd/filter_gradient.cc algorithms/winograd/plan.cc
  planning/plan.cc runtime/preparation.cc runtime/run.cc
  support/costs.cc support/isa.cc support/parallel.cc support/recycling.cc
  support/scratch.cc)
target_link_libraries(cpu_kernels PUBLIC settings)

# Only these objects get instruction-set flags.
function(add_isa name vector_bytes registers)
  add_library(${name} OBJECT kernels/kernels.cc)
  if(NOT -DJAXCONV_ONLY_INTEGERS IN_LIST ARGN)
    target_sources(${name} PRIVATE kernels/program.cc kernels/streaming.cc)
  endif()
  set_target_properties(${name} PROPERTIES UNITY_BUILD OFF)
  target_link_libraries(${name} PRIVATE settings)
  target_compile_definitions(${name} PRIVATE
    JAXCONV_ISA=${name} JAXCONV_VECTOR_BYTES=${vector_bytes} JAXCONV_REGISTERS=${registers}
    $<$<BOOL:${JAXCONV_SANITIZE}>:JAXCONV_ONLY_FOR_TESTS>)
  target_compile_options(${name} PRIVATE -O2 -ffp-contract=fast -fno-builtin -fno-tree-vectorize ${ARGN})
  target_sources(cpu_kernels PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_isa(baseline 16 15) # without FMA, one register holds the product
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_isa(avx2 32 16 -mavx2 -mfma -mf16c)
  add_isa(avx_vnni 32 16 -mavx2 -mfma -mf16c -mavxvnni -DJAXCONV_ONLY_INTEGERS)
  # The dot products appear only in kernels that isa.cc offers where the CPU has them.
  add_isa(avx512 64 32 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512bf16 -mavx512vnni
          -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # Its first scheduler would load all of a step's operands at once, and spill the sums.
    set(NEON_FLAGS -march=armv8-a -fno-schedule-insns)
  else()
    set(NEON_FLAGS "SHELL:-Xclang -target-feature -Xclang +dotprod"
                   "SHELL:-Xclang -target-feature -Xclang +bf16")
  endif()
  add_isa(neon 16 32 -DJAXCONV_NEON ${NEON_FLAGS})
endif()

if(JAXCONV_EMULATOR)
  add_isa(wide 64 32 -O1 -Wno-psabi -DJAXCONV_ONLY_FOR_TESTS)
  target_compile_definitions(cpu_kernels PRIVATE JAXCONV_EMULATOR)
endif()
