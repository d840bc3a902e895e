# Finds what the build needs inside Python packages, without importing them.

function(ask_python variable expression)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "from importlib.metadata import *; print(${expression})"
    OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()

ask_python(JAXLIB_INCLUDE_DIR "distribution('jaxlib').locate_file('jaxlib/include')")
ask_python(JAXLIB_VERSION "version('jaxlib')")
if(NOT EXISTS "${JAXLIB_INCLUDE_DIR}/xla/ffi/api/ffi.h")
  message(FATAL_ERROR "The build needs XLA's FFI headers: install jaxlib for ${Python_EXECUTABLE}")
endif()

ask_python(PYPI_NVCC_DIR "distribution('nvidia-cuda-nvcc').locate_file('nvidia/cu13/bin')")
