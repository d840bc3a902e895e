// A generated kernel is a shared library here, whose entry points take their parameters' addresses.
#include <dlfcn.h>
#include <elf.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <string>

#include "cuda_runtime.h"

// NOLINTBEGIN(readability-identifier-naming, concurrency-mt-unsafe): the names are CUDA's
cudaError_t cudaLibraryLoadData(cudaLibrary_t* library, const void* image, void*, void*, unsigned,
                                void*, void*, unsigned) {
  Elf64_Ehdr header;
  std::memcpy(&header, image, sizeof header);
  const size_t bytes = header.e_shoff + size_t{header.e_shnum} * header.e_shentsize;
  // The loader tells libraries apart by their names, so no name may come twice.
  static int count = 0;
  std::string path = std::string(P_tmpdir) + "/jaxconv" + std::to_string(count++) + "XXXXXX";
  const int file = mkstemp(path.data());
  if (file < 0) return fail_with("no temporary file can be made");
  const bool is_written = write(file, image, bytes) == static_cast<ssize_t>(bytes);
  close(file);
  *library = is_written ? dlopen(path.c_str(), RTLD_NOW) : nullptr;
  unlink(path.c_str());
  return *library ? cudaSuccess : fail_with(is_written ? dlerror() : "the disk is full");
}

cudaError_t cudaLibraryGetKernel(cudaKernel_t* kernel, cudaLibrary_t library, const char* name) {
  *kernel = dlsym(library, name);
  return *kernel ? cudaSuccess : fail_with("the library has no such kernel");
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                void** parameters) {
  auto* const entry = reinterpret_cast<void (*)(void*, void*)>(const_cast<void*>(kernel));
  return launch_emulated(*config, kernel, [&] { entry(parameters[0], parameters[1]); });
}
// NOLINTEND(readability-identifier-naming, concurrency-mt-unsafe)
